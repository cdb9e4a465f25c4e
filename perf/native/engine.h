/* The traffic loop of the load generator: one thread, one epoll set, any number of AMQP (or NATS)
 * connections that Python has already opened. It shares no code with the broker, so a fault cannot hide in both.
 *
 * Every body starts with a stamp, from which a consumer checks order, size and count:
 *     | run id: 2 | publisher: 2 | sequence: 4 | send time in ns: 8 |
 * Whatever Python passes by pointer must outlive the engine. Sockets stay Python's to close. */
#ifndef PERF_ENGINE_H
#define PERF_ENGINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* python: begin */
#define PERF_STAMP_SIZE 16
#define PERF_ID_SIZE 12
#define PERF_FRAME_MAX 131072
/* A histogram has 2^PERF_STEP_BITS buckets for each power of two of nanoseconds. */
#define PERF_STEP_BITS 6
#define PERF_BUCKETS 2432

/* The frames of one message, cut after the stamp. Only the head differs between messages. */
typedef struct {
    const uint8_t *head, *tail;
    size_t head_size, tail_size;
    size_t id_count, id_at[3]; /* Where in the head the message's own id is written, in hex. */
    size_t turn_at;            /* Unless 0, where its sequence % turn_count is, in eight hex digits. */
} perf_template;

/* Message n has shape n % shape_count. Order is promised within a lane, that is, a priority. */
typedef struct {
    uint32_t size, lane;
} perf_shape;

/* A limit, window or gap of zero means none. Each applies to one publisher or one consumer. */
typedef struct {
    uint16_t run_id;
    uint32_t publisher_count, consumer_count, lane_count, shape_count;
    const perf_shape *shapes;
    uint32_t copies; /* Deliveries expected of each message. */
    uint32_t window, confirm_window;
    uint32_t ack_every; /* Zero for auto-ack. */
    uint32_t turn_count;
    uint32_t commit_every; /* The publisher then waits for tx.commit-ok. */
    uint64_t publish_limit, consume_limit;
    double publish_gap_ns, consume_gap_ns;
    /* TLS is Python's. These return the bytes moved, 0 to wait, or -1 when the stream has ended. */
    int64_t (*tls_receive)(void *tls, uint8_t *into, size_t size);
    int64_t (*tls_send)(void *tls, const uint8_t *from, size_t size);
} perf_plan;

typedef struct {
    int fd;
    void *tls;
    bool publishes, consumes;
    bool responds; /* Answers each delivery at its reply-to, from a template without a method frame. */
    bool rejects;  /* Rejects each delivery for good, and does not count it. */
    bool speaks_nats;
    const perf_template *templates;
    uint32_t template_count;
} perf_role;

/* Totals since the start. `received` counts every delivery, `delivered` those of this run. */
typedef struct {
    uint64_t published, confirmed, nacked, returned, received, delivered;
    uint64_t out_of_order, wrong_size, blocked;
    uint64_t published_digest, delivered_digest; /* Tell a loss plus a repeat from neither. */
    uint64_t latency[PERF_BUCKETS], confirm_latency[PERF_BUCKETS];
} perf_totals;

typedef enum {
    PERF_RUNNING,
    PERF_FINISHED,
    PERF_HUNG_UP,
    PERF_SYSTEM_ERROR, /* See error_number. */
    PERF_MALFORMED,
    PERF_STOPPED_BY_METHOD /* See method. */
} perf_status;

typedef struct {
    perf_status status;
    int error_number;
    size_t method_size;
    uint8_t method[512]; /* The whole frame. */
} perf_fault;

typedef struct perf_engine perf_engine;

perf_engine *perf_new(const perf_plan *plan); /* NULL with errno set. */
void perf_free(perf_engine *engine);
/* `unread` is what Python took from the socket beyond the last frame it needed. */
bool perf_add(perf_engine *engine, const perf_role *role, const uint8_t *unread, size_t unread_size);
/* Runs until that CLOCK_MONOTONIC time, a signal, a fault, or nothing is left to do. */
perf_status perf_run(perf_engine *engine, uint64_t until_ns);
/* Ends publishing. Further runs collect the confirms and deliveries that are still due. */
void perf_stop(perf_engine *engine);
const perf_totals *perf_totals_of(const perf_engine *engine);
const perf_fault *perf_fault_of(const perf_engine *engine);
/* python: end */

#endif
