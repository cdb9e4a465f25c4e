#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "peer.h"

enum { EVENTS_MAX = 64 };
/* At high fixed rates, messages due within this time go together, so that pacing never spins. */
enum { PACE_TICK_NS = 50000 };

void perf_fail(perf_engine *engine, perf_status status) {
    if (engine->fault.status != PERF_RUNNING) return;
    engine->fault.status = status;
    engine->fault.error_number = errno;
}

uint8_t *perf_extend(perf_engine *engine, buffer *b, size_t size) {
    if (size > b->capacity - b->size) {
        size_t capacity = 2 * (b->size + size);
        uint8_t *bytes = realloc(b->bytes, capacity);
        if (!bytes) {
            perf_fail(engine, PERF_SYSTEM_ERROR);
            return NULL;
        }
        b->bytes = bytes;
        b->capacity = capacity;
    }
    b->size += size;
    return b->bytes + b->size - size;
}

void perf_wake(perf_engine *engine, peer *p) {
    if (p->ready) return;
    p->ready = true;
    p->next_ready = NULL;
    *engine->ready_end = p;
    engine->ready_end = &p->next_ready;
}

void perf_watch(perf_engine *engine, peer *p) {
    uint32_t wanted = (p->paused ? 0u : EPOLLIN) | (p->unflushed ? EPOLLOUT : 0u);
    if (wanted == p->watched) return;
    struct epoll_event event = {.events = wanted, .data.ptr = p};
    if (epoll_ctl(engine->epoll_fd, EPOLL_CTL_MOD, p->role.fd, &event)) perf_fail(engine, PERF_SYSTEM_ERROR);
    p->watched = wanted;
}

perf_engine *perf_new(const perf_plan *plan) {
    perf_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return NULL;
    engine->plan = *plan;
    engine->ready_end = &engine->ready;
    engine->pace_ns = NEVER;
    /* Confirms come out of order, so the unconfirmed may be spread over more than one window. */
    while (engine->confirm_mask < 4 * (uint64_t)plan->confirm_window)
        engine->confirm_mask = engine->confirm_mask << 1 | 1;
    size_t lanes = (size_t)plan->consumer_count * plan->publisher_count * plan->lane_count;
    engine->next_sequences = calloc(lanes + 1, sizeof(uint32_t));
    engine->publishers = calloc((size_t)plan->publisher_count + 1, sizeof(peer *));
    engine->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    engine->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    struct epoll_event timer = {.events = EPOLLIN | EPOLLET};
    if (engine->next_sequences && engine->publishers && engine->epoll_fd >= 0 && engine->timer_fd >= 0 &&
        !epoll_ctl(engine->epoll_fd, EPOLL_CTL_ADD, engine->timer_fd, &timer))
        return engine;
    int cause = errno;
    perf_free(engine);
    errno = cause;
    return NULL;
}

void perf_free(perf_engine *engine) {
    for (peer *p = engine->peers, *next; p; p = next) {
        next = p->next;
        free(p->output.bytes);
        free(p->unread.bytes);
        free(p->copies_seen);
        free(p->unconfirmed_ns);
        free(p);
    }
    if (engine->epoll_fd >= 0) close(engine->epoll_fd);
    if (engine->timer_fd >= 0) close(engine->timer_fd);
    free(engine->next_sequences);
    free(engine->publishers);
    free(engine);
}

static bool add_publisher(perf_engine *engine, peer *p) {
    const perf_plan *plan = &engine->plan;
    p->publisher = (uint16_t)engine->publishers_added;
    engine->publishers[engine->publishers_added++] = p;
    if (plan->window && plan->copies > 1 && !(p->copies_seen = calloc(plan->window, sizeof(uint32_t))))
        return false;
    return !plan->confirm_window || (p->unconfirmed_ns = calloc(engine->confirm_mask + 1, sizeof(uint64_t)));
}

bool perf_add(perf_engine *engine, const perf_role *role, const uint8_t *unread, size_t unread_size) {
    const perf_plan *plan = &engine->plan;
    if ((role->publishes && engine->publishers_added == plan->publisher_count) ||
        (role->consumes && engine->consumers_added == plan->consumer_count) ||
        ((role->publishes || role->responds) && !role->template_count) || unread_size > PERF_FRAME_MAX) {
        errno = EINVAL;
        return false;
    }
    peer *p = calloc(1, sizeof *p);
    if (!p) return false;
    p->role = *role;
    p->next = engine->peers;
    engine->peers = p;
    if (role->publishes && !add_publisher(engine, p)) return false;
    if (role->consumes) {
        size_t lanes = (size_t)plan->publisher_count * plan->lane_count;
        p->next_sequence = engine->next_sequences + lanes * engine->consumers_added++;
    }
    if (unread_size) {
        uint8_t *into = perf_extend(engine, &p->unread, unread_size);
        if (!into) return false;
        memcpy(into, unread, unread_size);
    }
    p->watched = EPOLLIN;
    struct epoll_event event = {.events = p->watched, .data.ptr = p};
    return !epoll_ctl(engine->epoll_fd, EPOLL_CTL_ADD, role->fd, &event);
}

static void start(perf_engine *engine) {
    uint64_t now_ns = clock_ns();
    engine->started = true;
    for (peer *p = engine->peers; p; p = p->next) {
        if (p->role.publishes) {
            /* Staggered, or many slow publishers would add up to bursts. */
            double share = (double)p->publisher / engine->publishers_added;
            p->first_due_ns = now_ns + (uint64_t)(share * engine->plan.publish_gap_ns);
            perf_wake(engine, p);
        }
        if (receives(p)) perf_receive(engine, p);
    }
}

/* Lets every rate-limited peer whose time has come go on. Those that still wait set pace_ns again. */
static void pace(perf_engine *engine, uint64_t now_ns) {
    engine->pace_ns = NEVER;
    for (peer *p = engine->peers; p; p = p->next) {
        if (p->paused && p->resume_ns <= now_ns) {
            p->paused = false;
            perf_receive(engine, p);
        } else if (p->paused) {
            engine->pace_ns = least(engine->pace_ns, p->resume_ns);
        }
        if (p->role.publishes && engine->plan.publish_gap_ns > 0 && !engine->stopped) {
            uint64_t due_ns = perf_next_due_ns(engine, p);
            if (due_ns <= now_ns)
                perf_wake(engine, p);
            else
                engine->pace_ns = least(engine->pace_ns, due_ns);
        }
    }
}

static void serve_ready(perf_engine *engine) {
    peer *p = engine->ready;
    engine->ready = NULL;
    engine->ready_end = &engine->ready;
    for (peer *next; p; p = next) {
        next = p->next_ready;
        p->ready = false;
        perf_send(engine, p);
    }
}

static bool finished(const perf_engine *engine) {
    const perf_plan *plan = &engine->plan;
    const perf_totals *totals = &engine->totals;
    bool consumed = plan->consume_limit && engine->consumers_done == engine->consumers_added;
    if (!engine->stopped) {
        if (!engine->publishers_added || !plan->publish_limit) return consumed;
        if (engine->publishers_done < engine->publishers_added) return false;
    }
    if (engine->unflushed_count) return false;
    if (plan->confirm_window && totals->confirmed + totals->nacked < totals->published) return false;
    uint64_t refused = least(totals->nacked + totals->returned, totals->published);
    return consumed || totals->delivered >= (totals->published - refused) * plan->copies;
}

/* A timer that is set once costs less than a timeout on every wait, and is exact. */
static void set_timer(perf_engine *engine, uint64_t at_ns, uint64_t now_ns) {
    if (engine->timer_ns > now_ns && engine->timer_ns <= at_ns) return;
    struct itimerspec when = {.it_value = {(time_t)(at_ns / 1000000000u), (long)(at_ns % 1000000000u)}};
    if (timerfd_settime(engine->timer_fd, TFD_TIMER_ABSTIME, &when, NULL)) perf_fail(engine, PERF_SYSTEM_ERROR);
    engine->timer_ns = at_ns;
}

static void handle(perf_engine *engine, const struct epoll_event *event) {
    peer *p = event->data.ptr;
    if (!p) return;
    if (event->events & EPOLLOUT) perf_wake(engine, p);
    if (!(event->events & (EPOLLIN | EPOLLERR | EPOLLHUP))) return;
    if (p->paused)
        perf_fail(engine, PERF_HUNG_UP);
    else
        perf_receive(engine, p);
}

perf_status perf_run(perf_engine *engine, uint64_t until_ns) {
    struct epoll_event events[EVENTS_MAX];
    if (!engine->started) start(engine);
    while (engine->fault.status == PERF_RUNNING) {
        uint64_t now_ns = clock_ns();
        if (now_ns >= engine->pace_ns) pace(engine, now_ns);
        serve_ready(engine);
        if (engine->fault.status != PERF_RUNNING) break;
        if (finished(engine)) return PERF_FINISHED;
        if (now_ns >= until_ns) break;

        uint64_t tick_ns = now_ns + PACE_TICK_NS;
        set_timer(engine, least(until_ns, engine->pace_ns > tick_ns ? engine->pace_ns : tick_ns), now_ns);
        int count = epoll_wait(engine->epoll_fd, events, EVENTS_MAX, engine->ready ? 0 : -1);
        if (count < 0) {
            if (errno != EINTR) perf_fail(engine, PERF_SYSTEM_ERROR);
            break;
        }
        for (int i = 0; i < count; i++) handle(engine, &events[i]);
    }
    return engine->fault.status;
}

void perf_stop(perf_engine *engine) {
    bool commits = engine->plan.commit_every && !engine->stopped;
    engine->stopped = true;
    for (peer *p = engine->peers; p; p = p->next) {
        if (commits && p->published % engine->plan.commit_every) perf_commit(engine, p);
        if (p->unacked) perf_ack(engine, p);
        perf_wake(engine, p);
    }
}

const perf_totals *perf_totals_of(const perf_engine *engine) { return &engine->totals; }

const perf_fault *perf_fault_of(const perf_engine *engine) { return &engine->fault; }
