/* Adds the broker's own headers, and a timestamp, to messages as they come in. */
#pragma once
#include "batch.h"

/* python: begin */
typedef struct {
    const char *defaults, *forced; /* Fields of a table: for where they are missing, and for everywhere. */
    size_t defaults_size, forced_size;
    bool has_timestamp, forces_timestamp;
    uint64_t timestamp;
} interception;

/* The first `count`. Every other byte stays as it is. False if one would be too large. */
bool batch_intercept(batch *b, uint64_t count, const interception *what);
/* python: end */
