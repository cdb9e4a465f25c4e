/* Turns one client's bytes into events and whole messages. It does no I/O and trusts no length.
 * It knows nothing of which channels are open: Python checks that, once for each event. */
#pragma once
#include "batch.h"
#include "events.h"

/* python: begin */
typedef enum {
    SCAN_PROTOCOL_HEADER,
    SCAN_HANDSHAKE, /* Stops after each method, since Python may change the rules. */
    SCAN_OPEN,
    SCAN_CLOSING,   /* Reports methods on channel 0 and skips the rest. */
    SCAN_DEAF
} scan_mode;

enum { SETTLE_ACK, SETTLE_REQUEUE, SETTLE_DISCARD, SETTLE_OUTCOME = 3, SETTLE_MULTIPLE = 4, SETTLE_BY_REJECT = 8 };

enum {
    /* After these the frames cannot be told apart, and the scanner is deaf. */
    FAULT_FRAME_TOO_LARGE = 1, /* size, limit */
    FAULT_FRAME_END,           /* frame type, the octet */
    FAULT_FRAME_TYPE,          /* frame type */
    /* After these it is closing. */
    FAULT_UNEXPECTED_FRAME,    /* the frame type expected, the one that came */
    FAULT_MALFORMED_METHOD,    /* class and method */
    FAULT_MALFORMED_HEADER,
    FAULT_OTHER_CLASS,         /* the content header's class */
    FAULT_TABLE_TOO_DEEP,
    FAULT_BODY_OVERRUN,        /* frame size, what was left of the body */
    FAULT_TOO_MUCH_UNFINISHED, /* publishes, their bytes */
    /* After this it skips the body and goes on. */
    FAULT_BODY_TOO_LARGE       /* size, limit */
};

enum { UNFINISHED_COUNT_MAX = 2048, UNFINISHED_SIZE_MAX = 1073741824, LARGE_BODY = 65536, EVENTS_SHARE = 256 };

typedef struct assembly assembly;

typedef struct {
    scan_mode mode;
    uint32_t frame_max;
    uint64_t body_max;
    bool hold_large;
    bool hold_still;  /* Stops as soon as no publish is unfinished. */
    batch *published; /* Not owned. EVENT_PUBLISH counts what was added to it. */
    uint64_t source;

    bool stopped;          /* The last feed ended early so that Python can act first. */
    bool had_its_share;    /* Or because Python has enough of its events for one turn. */
    assembly *unfinished;  /* Publishes begun, one a channel. */
    uint32_t unfinished_count, unfinished_capacity;
    uint64_t unfinished_size;
    assembly *in_body;     /* Set inside a body frame, whose payload is taken as it comes. */
    uint32_t frame_left;
    bool frames_are_bulky; /* The latest body began with a large frame, and no other method has come since. */
} scanner;

uint64_t scanner_held(const scanner *s); /* What has arrived of the unfinished publishes. */
/* python: end */

static inline bool scanner_is_still(const scanner *s) {
    return s->hold_still && s->mode == SCAN_OPEN && !s->unfinished_count;
}

/* Returns how much it used. The caller offers the rest again, with more behind it. */
size_t scanner_feed(scanner *s, events *found, const uint8_t *data, size_t size);
/* Inside a body frame: where its next bytes belong, so that they can be read straight there. */
size_t scanner_window(const scanner *s, uint8_t **at, bool *last_of_body);
void scanner_advance(scanner *s, size_t size);
void scanner_free(scanner *s);
