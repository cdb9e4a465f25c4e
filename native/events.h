/* What one poll found, as a flat array for Python to walk. Payloads share one buffer. */
#pragma once
#include "bytes.h"

/* python: begin */
enum {
    EVENT_PUBLISH = 1,     /* a channel, b size, c the union of the messages' flags, d the largest body; count messages */
    EVENT_SETTLE,          /* a channel, b first tag, c last tag, d SETTLE_ outcome and flags */
    EVENT_METHOD,          /* a channel; payload */
    EVENT_PROTOCOL_HEADER, /* payload */
    EVENT_FAULT,           /* a channel, b FAULT_ code, c and d its details */
    EVENT_LARGE_PUBLISH,   /* One began while they are held, and the socket is now paused. */
    EVENT_DRAINED,         /* The output fell to the mark that was asked for. */
    EVENT_HUNG_UP,         /* Seen while paused, so there may be more to read. */
    EVENT_CLOSED,
    EVENT_FILTER_IN,       /* payload: bytes from a filtered socket */
    EVENT_FILTER_OUT,      /* payload: bytes for a filtered socket */
    EVENT_READABLE,
    EVENT_LINK_BROKEN,
    EVENT_FIRST_RECORD = 16 /* From here on: a link's record, with its operation as the kind. */
};

typedef struct {
    uint64_t kind, source, a, b, c, d, count, payload_at, payload_size;
} event;

typedef struct {
    event *items;
    uint64_t count, capacity;
    uint8_t *payloads;
    uint64_t payloads_size, payloads_capacity;
} events;
/* python: end */

event *events_add(events *list, uint64_t kind, uint64_t source);
/* Adds to the payload of the newest event. */
void events_attach(events *list, const void *payload, size_t size);
/* The newest event, if it is of this kind, from this source, and has this `a`. */
static inline event *events_last(events *list, uint64_t kind, uint64_t source, uint64_t a) {
    event *last = list->count ? &list->items[list->count - 1] : NULL;
    return last && last->kind == kind && last->source == source && last->a == a ? last : NULL;
}
void events_clear(events *list);
void events_free(events *list);
