#include "poller.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "client.h"
#include "message_memory.h"

#define READY_MAX 32 /* Short turns answer early, so that clients work while we do. epoll takes turns. */
#define SHORT_WAIT_NS 80000
#define TURN_READ_MAX (2u << 20)
#define QUIET_POLLS_MAX 64 /* To look at a ring this often costs about as much as to ring its bell. */

poller *poller_new(void) {
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0) return NULL;
    poller *p = or_die(calloc(1, sizeof *p));
    p->epoll_fd = epoll_fd;
    TAILQ_INIT(&p->due);
    TAILQ_INIT(&p->dirty);
    TAILQ_INIT(&p->active);
    TAILQ_INIT(&p->resting);
    return p;
}

void poller_free(poller *p) {
    close(p->epoll_fd);
    events_free(&p->found);
    free(p->scratch);
    free(p);
}

int poller_fd(const poller *p) { return p->epoll_fd; }
events *poller_events(poller *p) { return &p->found; }

uint8_t *poller_scratch(poller *p, size_t size) {
    if (size > p->scratch_size) {
        free(p->scratch);
        p->scratch_size = size + READ_SHARE;
        p->scratch = or_die(malloc(p->scratch_size));
    }
    return p->scratch;
}

static bool add(poller *p, watched *w, uint32_t interest) {
    return !epoll_ctl(p->epoll_fd, EPOLL_CTL_ADD, w->fd, &(struct epoll_event){interest, {.ptr = w}});
}

watched *poller_watch(poller *p, int fd, uint64_t source) {
    watched *w = or_die(malloc(sizeof *w));
    *w = (watched){WATCHED_PLAIN, fd, source};
    if (add(p, w, EPOLLIN)) return w;
    free(w);
    return NULL;
}

void poller_unwatch(poller *p, watched *w) {
    epoll_ctl(p->epoll_fd, EPOLL_CTL_DEL, w->fd, NULL);
    free(w);
}

peer *peer_open(poller *p, void *memory, size_t size, bool first, int own_bell, int other_bell, int socket,
                uint64_t source, batch *received) {
    peer *other = or_die(calloc(1, sizeof *other));
    other->bell = (watched){WATCHED_BELL, own_bell, source};
    other->other_bell = other_bell;
    other->poller = p;
    /* Edge-triggered, so that the bell need never be read. */
    if (link_attach(&other->link, memory, size, first, socket, source, received) &&
        (own_bell < 0 || add(p, &other->bell, EPOLLIN | EPOLLET))) {
        TAILQ_INSERT_TAIL(&p->active, other, peers);
        return other;
    }
    free(other);
    return NULL;
}

peer *peer_open_stream(poller *p, void *memory, size_t size, uint64_t source, batch *received) {
    peer *other = peer_open(p, memory, size, true, -1, -1, -1, source, received);
    if (!other) return NULL;
    ring_attach(&other->far_in, other->link.out.memory, size / 2, false);
    ring_attach(&other->far_out, other->link.in.memory, size / 2, true);
    return other;
}

static void activate(peer *other) {
    other->quiet_polls = 0;
    if (!other->is_resting) return;
    other->is_resting = false;
    link_wake(&other->link);
    TAILQ_REMOVE(&other->poller->resting, other, peers);
    TAILQ_INSERT_TAIL(&other->poller->active, other, peers);
}

static void rest(peer *other) {
    other->is_resting = true;
    TAILQ_REMOVE(&other->poller->active, other, peers);
    TAILQ_INSERT_TAIL(&other->poller->resting, other, peers);
}

size_t peer_take(peer *other, char *bytes, size_t size) {
    link_flush(&other->link);
    ring_look(&other->far_in);
    size = ring_read(&other->far_in, bytes, size);
    ring_publish(&other->far_in);
    return size;
}

size_t peer_give(peer *other, const char *bytes, size_t size) {
    activate(other);
    ring_look(&other->far_out);
    size = ring_write(&other->far_out, bytes, size);
    ring_publish(&other->far_out);
    return size;
}

void peer_join(peer *other, uint32_t operation) { other->link.joinable = operation; }

void peer_close(poller *p, peer *other) {
    if (other->bell.fd >= 0) epoll_ctl(p->epoll_fd, EPOLL_CTL_DEL, other->bell.fd, NULL);
    activate(other);
    TAILQ_REMOVE(&p->active, other, peers);
    link_detach(&other->link);
    free(other);
}

void peer_send(peer *other, uint32_t operation, uint64_t a, uint64_t b, uint64_t c, uint64_t d, const char *payload,
               uint32_t payload_size) {
    activate(other);
    link_send(&other->link, (record_head){operation, payload_size, 0, a, b, c, d}, payload, NULL);
}

bool peer_send_entries(peer *other, uint32_t operation, uint64_t a, uint64_t b, batch *entries) {
    activate(other);
    return link_send(&other->link, (record_head){.operation = operation, .a = a, .b = b}, NULL, entries);
}

uint64_t peer_unread(peer *other) {
    return other->link.backlog.size + other->link.out.capacity - ring_look(&other->link.out);
}

bool peer_is_midway(const peer *other) { return link_is_midway(&other->link); }

static void ring_bell(peer *other) {
    if (other->other_bell >= 0) eventfd_write(other->other_bell, 1);
}

bool poller_prepare_to_sleep(poller *p) {
    if (!TAILQ_EMPTY(&p->due) || !TAILQ_EMPTY(&p->dirty) || mappings_have_steps()) return false;
    p->asked_to_ring = true;
    peer *other;
    TAILQ_FOREACH(other, &p->active, peers) if (!link_sleep(&other->link)) return false;
    return true;
}

static void serve_due(poller *p) {
    struct client_list due = p->due;
    TAILQ_INIT(&p->due);
    for (client *c; (c = TAILQ_FIRST(&due));) {
        TAILQ_REMOVE(&due, c, due);
        c->is_due = false;
        client_serve_due(c);
    }
}

static void serve_ready(poller *p, const struct epoll_event *ready, size_t count) {
    /* A turn stops reading at TURN_READ_MAX. The next starts elsewhere, so that nobody is starved. */
    size_t read = 0, start = count > 1 && p->overloaded ? p->polls * 2654435761u % count : 0;
    for (size_t i = 0; i < count; i++) {
        const struct epoll_event *one = &ready[(start + i) % count];
        watched *w = one->data.ptr;
        if (w->kind == WATCHED_PLAIN) events_add(&p->found, EVENT_READABLE, w->source);
        if (w->kind == WATCHED_BELL) activate((peer *)w);
        if (w->kind == WATCHED_CLIENT)
            read += client_serve_ready((client *)w, read < TURN_READ_MAX ? one->events : one->events & EPOLLOUT);
    }
    looking_note_read(&p->looking, read);
    p->overloaded = read >= TURN_READ_MAX;
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static bool a_ring_has_work(poller *p) {
    peer *other;
    TAILQ_FOREACH(other, &p->active, peers) if (link_has_work(&other->link)) return true;
    return false;
}

/* Waking a core costs more than a short wait, so while waits are short we may look instead of sleeping. */
static int await_ready(poller *p, struct epoll_event *ready, int timeout_ms) {
    if (!timeout_ms || !TAILQ_EMPTY(&p->dirty)) return epoll_wait(p->epoll_fd, ready, READY_MAX, 0);
    uint64_t began_ns = now_ns();
    looking_note_wait(&p->looking, began_ns);
    while (p->waits_are_short && p->looking.is_on && now_ns() - began_ns < SHORT_WAIT_NS) {
        int count = epoll_wait(p->epoll_fd, ready, READY_MAX, 0);
        if (count || a_ring_has_work(p)) return count;
        sched_yield();
    }
    int count = epoll_wait(p->epoll_fd, ready, READY_MAX, poller_prepare_to_sleep(p) ? timeout_ms : 0);
    p->waits_are_short = now_ns() - began_ns < SHORT_WAIT_NS;
    return count;
}

/* With more than two parties the others keep us busy enough, and their processes need the cores. */
static void note_sources(poller *p) {
    if (p->found.count > 1) p->waits_are_short = false;
    if (p->found.count != 1) return;
    uint64_t source = p->found.items[0].source;
    if (source == p->last_sources[0]) return;
    if (source != p->last_sources[1]) p->waits_are_short = false;
    p->last_sources[1] = p->last_sources[0];
    p->last_sources[0] = source;
}

/* Their bells may wait behind many sockets. */
static void look_at_resting(poller *p) {
    for (peer *next, *other = TAILQ_FIRST(&p->resting); other; other = next) {
        next = other->peers.next;
        if (link_has_work(&other->link)) activate(other);
    }
}

static void receive_from_active(poller *p) {
    for (peer *next, *other = TAILQ_FIRST(&p->active); other; other = next) {
        next = other->peers.next;
        record_link *l = &other->link;
        uint64_t position = l->in.position;
        if (link_receive(l, &p->found)) ring_bell(other);
        looking_note_read(&p->looking, l->in.position - position);
        if (l->in.position != position || link_is_sending(l)) other->quiet_polls = 0;
        else if (++other->quiet_polls > QUIET_POLLS_MAX && link_sleep(l)) rest(other);
    }
}

uint64_t poller_poll(poller *p, int timeout_ms) {
    struct epoll_event ready[READY_MAX];
    note_sources(p);
    events_clear(&p->found);
    p->polls++;
    mappings_step();
    if (!TAILQ_EMPTY(&p->due) || mappings_have_steps()) timeout_ms = 0;
    serve_due(p);
    int count = await_ready(p, ready, timeout_ms);
    peer *other;
    if (p->asked_to_ring) TAILQ_FOREACH(other, &p->active, peers) link_wake(&other->link);
    p->asked_to_ring = false;
    if (count > 0) serve_ready(p, ready, (size_t)count);
    if (count == READY_MAX) look_at_resting(p);
    receive_from_active(p);
    return p->found.count;
}

void poller_flush(poller *p) {
    peer *other;
    TAILQ_FOREACH(other, &p->active, peers) if (link_flush(&other->link)) ring_bell(other);
    for (client *c; (c = TAILQ_FIRST(&p->dirty));) {
        TAILQ_REMOVE(&p->dirty, c, dirty);
        c->is_dirty = false;
        client_flush(c);
    }
}
