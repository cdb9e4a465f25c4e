/* What a client's socket knows of a protocol's scanner, which turns its bytes into events and whole messages.
 * A scanner does no I/O and trusts no length. Its own struct begins with this one. */
#pragma once
#include "batch.h"
#include "events.h"

/* python: begin */
typedef enum {
    SCAN_PROTOCOL_HEADER,
    SCAN_HANDSHAKE, /* Stops after each packet, since Python may change the rules. */
    SCAN_OPEN,
    SCAN_CLOSING,   /* Reports what a closing needs, and skips the rest. */
    SCAN_DEAF
} scan_mode;

enum { SETTLE_ACK, SETTLE_REQUEUE, SETTLE_DISCARD };
enum { LARGE_BODY = 65536, EVENTS_SHARE = 256 };

typedef struct scanner_functions scanner_functions;

typedef struct {
    const scanner_functions *functions;
    scan_mode mode;
    bool hold_large;
    bool hold_still;  /* Stops as soon as no publish is unfinished. */
    batch *published; /* Not owned. EVENT_PUBLISH counts what was added to it. */
    uint64_t source;

    bool stopped;       /* The last feed ended early so that Python can act first. */
    bool had_its_share; /* Or because Python has enough of its events for one turn. */
    bool is_bulky;      /* The latest body came in large pieces, and so the next is likely to. */
    uint32_t unfinished_count; /* Publishes begun. */
} scanner;
/* python: end */

struct scanner_functions {
    /* Returns how much it used. The caller offers the rest again, with more behind it. */
    size_t (*feed)(scanner *s, events *found, const uint8_t *data, size_t size);
    /* Inside a body: where its next bytes belong, so that they can be read straight there. */
    size_t (*window)(const scanner *s, uint8_t **at, bool *last_of_body);
    void (*advance)(scanner *s, size_t size);
    uint64_t (*held)(const scanner *s); /* What has arrived of the unfinished publishes. */
    void (*destroy)(scanner *s);
    size_t gap_size; /* Between one window of a body and the next. */
};

static inline bool scanner_is_still(const scanner *s) {
    return s->hold_still && s->mode == SCAN_OPEN && !s->unfinished_count;
}
