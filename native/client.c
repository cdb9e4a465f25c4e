#include "client.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define DIRECT_READ_MIN (16u << 10)
#define EDGE_SIZE 1024u
#define DIRECT_READ_SHARE (1u << 20) /* A large body costs little to scan, so its share is larger. */
/* What is read must travel with a socket that moves, and cannot be paged out under an alarm. */
#define SMALL_READ_SHARE (16u << 10)
#define FILTER_SHARE (256u << 10)
#define PIECES_MAX 256

static void mark_due(client *c) {
    if (!c->is_due) TAILQ_INSERT_TAIL(&c->poller->due, c, due);
    c->is_due = true;
}

static void mark_dirty(client *c) {
    if (!c->is_dirty) TAILQ_INSERT_TAIL(&c->poller->dirty, c, dirty);
    c->is_dirty = true;
}

static bool update_interest(client *c) {
    /* epoll reports a hang-up whatever is asked for, so a socket we cannot act on leaves the set. */
    bool absent = c->closed || (c->paused && c->hung_up);
    uint32_t wanted = absent ? 0 : (c->paused ? EPOLLRDHUP : EPOLLIN) | (c->full ? EPOLLOUT : 0u);
    if (wanted == c->interest) return true;
    int change = !wanted ? EPOLL_CTL_DEL : c->interest ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    c->interest = wanted;
    return !epoll_ctl(c->poller->epoll_fd, change, c->watched.fd, &(struct epoll_event){wanted, {.ptr = c}});
}

static size_t skip(scanner *s, events *found, const uint8_t *data, size_t size) {
    (void)s, (void)found, (void)data;
    return size;
}

static size_t no_window(const scanner *s, uint8_t **at, bool *last_of_body) {
    (void)s, (void)at, (void)last_of_body;
    return 0;
}

static void destroy_deaf(scanner *s) { free(s); }

static scanner *deaf_scanner(void) {
    static const scanner_functions functions = {.feed = skip, .window = no_window, .destroy = destroy_deaf};
    scanner *s = or_die(malloc(sizeof *s));
    *s = (scanner){.functions = &functions, .mode = SCAN_DEAF};
    return s;
}

client *client_open(poller *p, int fd, uint64_t source, scanner *s, batch *published) {
    client *c = or_die(calloc(1, sizeof *c));
    c->watched = (watched){WATCHED_CLIENT, fd, source};
    c->poller = p;
    c->scanner = s ? s : deaf_scanner();
    c->scanner->published = published, c->scanner->source = source;
    if (update_interest(c)) return c;
    c->scanner->functions->destroy(c->scanner);
    free(c);
    return NULL;
}

void client_close(client *c) {
    client_flush(c);
    c->closed = true;
    update_interest(c);
    if (c->is_due) TAILQ_REMOVE(&c->poller->due, c, due);
    if (c->is_dirty) TAILQ_REMOVE(&c->poller->dirty, c, dirty);
    c->scanner->functions->destroy(c->scanner);
    output_consume(&c->plain, UINT64_MAX);
    output_consume(&c->wire, UINT64_MAX);
    free(c->unscanned);
    free(c);
}

scanner *client_scanner(client *c) { return c->scanner; }
uint64_t client_unfinished_size(const client *c) { return c->scanner->functions->held(c->scanner); }
client_counters *client_count(client *c) { return &c->counters; }
uint64_t client_backlog(const client *c) { return c->plain.size + c->wire.size; }
void client_filter(client *c, bool filtered) { c->filtered = filtered; }

const uint8_t *client_unscanned(const client *c, size_t *size) {
    *size = c->unscanned_size;
    return c->unscanned;
}

void client_pause(client *c, bool paused) {
    c->paused = paused || scanner_is_still(c->scanner);
    update_interest(c);
    if (!c->paused && c->unscanned_size) mark_due(c);
}

void client_watch_drain(client *c, uint64_t backlog) {
    c->watches_drain = true;
    c->drain_mark = backlog;
    mark_due(c);
}

void client_finish(client *c) {
    c->finishing = true;
    c->scanner->mode = SCAN_DEAF;
    client_pause(c, false);
    mark_dirty(c);
}

static void keep_unscanned(client *c, const void *data, size_t size) {
    if (!size) return;
    c->unscanned = or_die(realloc(c->unscanned, c->unscanned_size + size));
    memcpy(c->unscanned + c->unscanned_size, data, size);
    c->unscanned_size += size;
}

void client_feed(client *c, const char *data, size_t size) {
    keep_unscanned(c, data, size);
    mark_due(c);
}

output *client_output(client *c) {
    if (c->filtered) mark_due(c);
    else mark_dirty(c);
    return c->filtered ? &c->plain : &c->wire;
}

void client_write_wire(client *c, const char *data, size_t size) {
    output_add(&c->wire, data, size, NULL);
    mark_dirty(c);
}

void client_write(client *c, const char *data, size_t size) { output_add(client_output(c), data, size, NULL); }

static void scan(client *c, const uint8_t *data, size_t size) {
    events *found = &c->poller->found;
    uint8_t *previous = c->unscanned;
    size_t used = c->scanner->functions->feed(c->scanner, found, data, size);
    c->unscanned = NULL;
    c->unscanned_size = 0;
    if (used < size) keep_unscanned(c, data + used, size - used);
    free(previous);
    bool must_wait = c->scanner->stopped || scanner_is_still(c->scanner);
    if (must_wait && c->scanner->mode == SCAN_OPEN) client_pause(c, true);
    else if ((must_wait || c->scanner->had_its_share) && c->unscanned_size) mark_due(c);
}

static bool is_drained(const client *c) { return c->watches_drain && client_backlog(c) <= c->drain_mark; }

static void hand_to_filter(client *c) {
    struct iovec piece;
    events_add(&c->poller->found, EVENT_FILTER_OUT, c->watched.source);
    for (size_t left = FILTER_SHARE, size; left && output_peek(&c->plain, &piece, 1); left -= size) {
        size = least(left, piece.iov_len);
        events_attach(&c->poller->found, piece.iov_base, size);
        output_consume(&c->plain, size);
    }
}

void client_serve_due(client *c) {
    if (is_drained(c)) {
        c->watches_drain = false;
        events_add(&c->poller->found, EVENT_DRAINED, c->watched.source);
    }
    if (c->plain.size && !c->full && !c->broken) hand_to_filter(c);
    if (c->unscanned_size && !c->paused) {
        size_t before = c->unscanned_size;
        scan(c, c->unscanned, before);
        /* Python must see these events before more input, or the end of it, comes behind them. */
        if (c->unscanned_size < before) c->served_in_poll = c->poller->polls;
    }
}

/* Returns what it got, or 0 if there is nothing now or ever. */
static size_t receive(client *c, struct iovec *pieces, size_t count) {
    ssize_t size = count == 1 ? recv(c->watched.fd, pieces->iov_base, pieces->iov_len, 0)
                              : recvmsg(c->watched.fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = count}, 0);
    if (size > 0) {
        c->counters.reads++;
        c->counters.bytes_in += (size_t)size;
        return (size_t)size;
    }
    if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
        c->closed = true;
        update_interest(c);
        events_add(&c->poller->found, EVENT_CLOSED, c->watched.source);
    }
    return 0;
}

static size_t read_share(const client *c) {
    return c->scanner->hold_still || c->scanner->hold_large ? SMALL_READ_SHARE : READ_SHARE;
}

static size_t read_filtered(client *c) {
    uint8_t *scratch = poller_scratch(c->poller, READ_SHARE);
    size_t size = receive(c, &(struct iovec){scratch, read_share(c)}, 1);
    if (size) {
        events_add(&c->poller->found, EVENT_FILTER_IN, c->watched.source);
        events_attach(&c->poller->found, scratch, size);
    }
    return size;
}

static size_t read_through_scratch(client *c, size_t share) {
    size_t kept = c->unscanned_size;
    uint8_t *scratch = poller_scratch(c->poller, kept + share);
    size_t size = receive(c, &(struct iovec){scratch + kept, share}, 1);
    if (!size) return 0;
    store_bytes(scratch, c->unscanned, kept);
    scan(c, scratch, kept + size);
    return size;
}

static size_t read_plain(client *c) {
    const scanner_functions *functions = c->scanner->functions;
    size_t total = 0, asked, size;
    do {
        uint8_t *window, behind[EDGE_SIZE];
        bool last_of_body;
        size_t window_size = c->unscanned_size ? 0 : functions->window(c->scanner, &window, &last_of_body);
        if (window_size >= DIRECT_READ_MIN) {
            /* Read just far enough behind the frame to learn where the next one goes. */
            size_t behind_size = last_of_body ? sizeof behind : functions->gap_size;
            asked = window_size + behind_size;
            size = receive(c, (struct iovec[]){{window, window_size}, {behind, behind_size}}, 2);
            functions->advance(c->scanner, least(size, window_size));
            if (size > window_size) scan(c, behind, size - window_size);
        } else if (c->scanner->is_bulky && !c->unscanned_size) {
            /* The next frame is likely to be bulky too, and what scratch takes of it is copied twice. */
            size = read_through_scratch(c, asked = window_size + EDGE_SIZE);
        } else {
            return total + read_through_scratch(c, read_share(c));
        }
        total += size;
    } while (size == asked && total < DIRECT_READ_SHARE && !c->paused && c->scanner->is_bulky);
    return total;
}

size_t client_serve_ready(client *c, uint32_t ready) {
    if (ready & EPOLLOUT) {
        c->full = false;
        mark_dirty(c);
    }
    if (!(ready & ~(uint32_t)EPOLLOUT) || c->served_in_poll == c->poller->polls) return 0;
    if (!c->paused) return c->filtered ? read_filtered(c) : read_plain(c);
    if (!(ready & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))) return 0;
    c->hung_up = true;
    update_interest(c);
    events_add(&c->poller->found, EVENT_HUNG_UP, c->watched.source);
    return 0;
}

void client_flush(client *c) {
    struct iovec pieces[PIECES_MAX];
    while (c->wire.size && !c->full && !c->broken) {
        size_t count = (size_t)output_peek(&c->wire, pieces, PIECES_MAX), offered = 0;
        for (size_t i = 0; i < count; i++) offered += pieces[i].iov_len;
        ssize_t size = count == 1 ? send(c->watched.fd, pieces->iov_base, offered, MSG_NOSIGNAL)
                                  : sendmsg(c->watched.fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = count}, MSG_NOSIGNAL);
        if (size >= 0) {
            c->counters.writes++;
            c->counters.bytes_out += (size_t)size;
            output_consume(&c->wire, (size_t)size);
            c->full = (size_t)size < offered;
        } else if (errno == EAGAIN) {
            c->full = true;
        } else if (errno != EINTR) {
            /* The output is kept, so that no credit is given for it. Reading will find the end. */
            c->broken = true;
        }
    }
    if (c->finishing && !client_backlog(c) && !c->broken) {
        shutdown(c->watched.fd, SHUT_WR);
        c->broken = true;
    }
    update_interest(c);
    if (is_drained(c) || (c->plain.size && !c->full && !c->broken)) mark_due(c);
}
