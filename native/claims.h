/* What a consumer has of a queue, in the form that its worker keeps and shows to the queue's next leader. */
#pragma once
#include "batch.h"

/* python: begin */
typedef struct {
    uint64_t tag, index, returns;
} claim; /* Packed in a row, and not aligned. */

/* Adds copies of all that `delivered` has to `held`, without their messages and under consecutive tags. */
void claims_note(batch *held, batch *delivered, uint64_t first_tag);
/* Writes a claim for each of `count` entries, which it has. */
void claims_pack(batch *b, uint64_t position, uint64_t count, unsigned more_returns, bool reverse,
                 claim *packed);
/* Adds to `held` what `claims_note` would have for these. */
void claims_unpack(batch *held, const char *packed, size_t size);
/* Moves the claimed entries to `to`, each with its claim's tag and at least its returns. An entry is looked
 * for in lanes[index >> lane_shift], which is NULL or sorted by index. Returns how many were not there. */
uint64_t claims_take(batch *to, batch **lanes, uint64_t lane_count, unsigned lane_shift, const char *packed,
                     size_t size);
/* Raises ends[index >> lane_shift] above the index of each entry. */
void claims_ends(batch *b, uint64_t *ends, uint64_t lane_count, unsigned lane_shift);
/* python: end */
