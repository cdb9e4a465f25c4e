/* What passing messages on from a queue needs, so that Python decides once for a run of like ones.
 * `names` is a list of headers' names, as short strings. Every entry must have its message in memory. */
#pragma once
#include "batch.h"

/* python: begin */
typedef struct {
    uint64_t count;
    size_t size;
} likeness;

/* Abridges the message at `position`: its flags (16 bits), its route, and a property list with only its
 * expiration and the headers that are named. Returns how many in a row, at most `count_max`, abridge to the
 * same, and that size. If it exceeds `capacity`, the count is 0 and `out` is of no use. */
likeness batch_abridge(batch *b, uint64_t position, uint64_t count_max, const char *names, size_t names_size,
                       uint8_t *out, size_t capacity);

/* Gives `count` entries new messages, with `fields` in place of the headers that are named, and as their last.
 * An empty `route` keeps their own. `flags` and a result of false are as for batch_rewrite. */
bool batch_splice(batch *b, uint64_t position, uint64_t count, const char *route, size_t route_size,
                  const char *names, size_t names_size, const char *fields, size_t fields_size,
                  bool keeps_expiration, unsigned flags);

/* The first header of that name in each of `count` entries, or INT64_MIN where that is no integer. */
void batch_header_integers(batch *b, uint64_t position, uint64_t count, const char *name, int64_t *out);
/* Like batch_splice, for one header that gets its own value in each. */
bool batch_set_header_integers(batch *b, uint64_t position, uint64_t count, const char *name, const int64_t *values);

/* Four numbers for each entry: its index, enqueued_ms, size and flags. */
void batch_columns(batch *b, uint64_t *out);
/* Copies the entries that have these indexes, in this order. `from` is sorted by index. */
void batch_pick(batch *to, batch *from, const uint64_t *indexes, uint64_t count);
/* python: end */
