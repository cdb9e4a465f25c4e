/* Whether a poller should look for its next event instead of sleeping. That costs a whole core, and pays only
 * where a client waits for each answer. So both ways are timed, and looking goes on while it raises the rate. */
#pragma once
#include "bytes.h"

typedef struct {
    bool is_on;
    uint32_t waits, periods; /* Since this period began, and since `is_on` changed. */
    uint32_t failures;       /* Periods in a row in which looking gained nothing. */
    uint32_t rest;           /* Periods of sleeping before the next trial. */
    uint64_t began_ns, size; /* Of this period. */
    double sleeping_rate;    /* In the best of the last periods of sleeping. */
} looking;

/* The rate is in bytes, since looking finds one by one the events that sleeping finds joined. */
static inline void looking_note_read(looking *l, uint64_t size) { l->size += size; }
void looking_note_wait(looking *l, uint64_t now_ns);
