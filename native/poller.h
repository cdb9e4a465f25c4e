/* One epoll set over a process's client sockets, ring doorbells and plain descriptors.
 * A turn is: poller_poll, Python walks the events, poller_flush. */
#pragma once
#include "link.h"
#include "looking.h"
#include "tail_queue.h"

/* python: begin */
typedef struct poller poller;
typedef struct watched watched;
typedef struct peer peer;

poller *poller_new(void); /* NULL with errno on failure. */
void poller_free(poller *p);
int poller_fd(const poller *p);
events *poller_events(poller *p); /* Valid until the next poll. */

/* Waits at most `timeout_ms` for events, and returns how many there are. */
uint64_t poller_poll(poller *p, int timeout_ms);
void poller_flush(poller *p);
/* Asks peers to ring. True if nothing is pending, so that the caller may wait on poller_fd. */
bool poller_prepare_to_sleep(poller *p);

/* EVENT_READABLE for as long as `fd` is. NULL with errno on failure. */
watched *poller_watch(poller *p, int fd, uint64_t source);
void poller_unwatch(poller *p, watched *w);

/* A link to another process. Doorbells are eventfds; for `socket` see link.h. The caller keeps all it
 * passes until after peer_close. NULL on failure. */
peer *peer_open(poller *p, void *memory, size_t size, bool first, int own_bell, int other_bell, int socket,
                uint64_t source, batch *received);
/* A link whose other end is reached through Python: peer_take gives the bytes to send, and peer_give
 * takes those that came. Both return how many they copied. `memory` is private and all zeros. */
peer *peer_open_stream(poller *p, void *memory, size_t size, uint64_t source, batch *received);
size_t peer_take(peer *other, char *bytes, size_t size);
size_t peer_give(peer *other, const char *bytes, size_t size);
void peer_join(peer *other, uint32_t operation); /* See `joinable` in link.h. */
void peer_close(poller *p, peer *other);
void peer_send(peer *other, uint32_t operation, uint64_t a, uint64_t b, uint64_t c, uint64_t d,
               const char *payload, uint32_t payload_size);
bool peer_send_entries(peer *other, uint32_t operation, uint64_t a, uint64_t b, batch *entries); /* As link_send. */
uint64_t peer_unread(peer *other); /* Bytes sent that the other end has not taken yet. */
bool peer_is_midway(const peer *other); /* As link_is_midway. */
/* python: end */

#define READ_SHARE (128u << 10) /* Of one client in one turn. */

struct watched {
    enum { WATCHED_PLAIN, WATCHED_CLIENT, WATCHED_BELL } kind;
    int fd;
    uint64_t source;
};

struct peer {
    watched bell;
    int other_bell;
    poller *poller;
    uint32_t quiet_polls;
    bool is_resting;
    TAILQ_ENTRY(peer) peers;
    ring far_in, far_out; /* Of a stream: the ends that another process would have. */
    record_link link;
};

struct poller {
    int epoll_fd;
    events found;
    uint64_t polls, last_sources[2];
    looking looking;
    uint8_t *scratch;
    size_t scratch_size;
    bool asked_to_ring, overloaded, waits_are_short;
    TAILQ_HEAD(client_list, client) due, dirty; /* With something for the next poll, or the next flush. */
    /* A turn looks only at the active. One that has long been quiet rests until it is sent to or its bell rings. */
    TAILQ_HEAD(, peer) active, resting;
};

uint8_t *poller_scratch(poller *p, size_t size);
