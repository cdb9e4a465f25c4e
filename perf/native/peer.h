/* What the engine's three parts share: loop.c waits, send.c writes and receive.c reads. */
#ifndef PERF_PEER_H
#define PERF_PEER_H

#include <endian.h>
#include <string.h>
#include <time.h>

#include "engine.h"

enum { FRAME_METHOD = 1, FRAME_HEADER = 2, FRAME_BODY = 3, FRAME_HEARTBEAT = 8, FRAME_END = 0xCE };
enum { FRAME_PREFIX = 7, CHANNEL = 1 };
/* Large enough to make a system call's fixed cost vanish, small enough to stay in the L2 cache. */
enum { BATCH_SIZE = 256 * 1024, INPUT_SIZE = BATCH_SIZE + PERF_FRAME_MAX };
#define NEVER UINT64_MAX
#define METHOD(class_id, method_id) ((uint32_t)(class_id) << 16 | (method_id))

typedef struct {
    uint16_t run_id, publisher;
    uint32_t sequence;
    uint64_t sent_ns;
} stamp;
_Static_assert(sizeof(stamp) == PERF_STAMP_SIZE, "a stamp is copied as it lies in memory");

typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
} buffer;

/* The message that a connection is in the middle of receiving. */
typedef struct {
    enum { AWAIT_METHOD, AWAIT_HEADER, AWAIT_BODY } awaits;
    bool returned, redelivered;
    bool bulky; /* Its frames are worth skipping, and so, probably, are the next message's. */
    uint64_t tag, size, size_seen;
    size_t frame_left; /* Of the current body frame, with its end byte. */
    stamp stamp;
    uint8_t reply_to_size, reply_to[255];
} arrival;

/* One connection. */
typedef struct peer {
    perf_role role;
    struct peer *next, *next_ready;
    bool ready, paused, unflushed;
    uint32_t watched;

    buffer output;
    size_t output_sent;
    const uint8_t *tail; /* Follows the output; a large body is sent from where it lies. */
    size_t tail_size;

    uint16_t publisher;
    uint64_t published, completed, first_due_ns;
    uint32_t *copies_seen;      /* By sequence % window, when a message has several copies. */
    uint64_t *unconfirmed_ns;   /* Send times by sequence & confirm_mask; zero once confirmed. */
    uint64_t confirmed_below, confirm_count;
    uint64_t commits_done;

    buffer unread;
    arrival arrival;
    uint64_t received, last_tag, resume_ns;
    uint32_t unacked;
    uint32_t *next_sequence; /* By publisher and lane: the least that would be in order. */
} peer;

struct perf_engine {
    perf_plan plan;
    perf_totals totals;
    perf_fault fault;
    int epoll_fd, timer_fd;
    uint64_t timer_ns, pace_ns, confirm_mask;
    bool started, stopped;
    peer *peers, *ready, **ready_end, **publishers;
    uint32_t publishers_added, publishers_done, consumers_added, consumers_done, unflushed_count;
    uint32_t *next_sequences;
    uint8_t input[INPUT_SIZE];
};

/* loop.c */
void perf_fail(perf_engine *engine, perf_status status);
void perf_wake(perf_engine *engine, peer *p);
void perf_watch(perf_engine *engine, peer *p);
uint8_t *perf_extend(perf_engine *engine, buffer *b, size_t size); /* NULL after a fault. */

/* send.c */
void perf_send(perf_engine *engine, peer *p);
void perf_flush(perf_engine *engine, peer *p);
void perf_ack(perf_engine *engine, peer *p);
void perf_reject(perf_engine *engine, peer *p);
void perf_commit(perf_engine *engine, peer *p);
void perf_reply(perf_engine *engine, peer *p);
uint64_t perf_next_due_ns(const perf_engine *engine, const peer *p);

/* receive.c */
void perf_receive(perf_engine *engine, peer *p);

static inline bool receives(const peer *p) { return p->role.consumes || p->role.responds || p->role.rejects; }

static inline uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline uint64_t digest(const stamp *s) {
    uint64_t mixed = ((uint64_t)s->publisher << 32 | s->sequence) * 0x9E3779B97F4A7C15u;
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9u;
}

#endif
