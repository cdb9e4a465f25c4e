/* Sets of log indexes, in the two forms that the store meets.
 * Ranges are packed [first, end) pairs as workers send them: in any order, and not aligned.
 * A mask has one bit for each index in [first, end). */
#pragma once
#include "batch.h"

/* python: begin */
void pairs_sort(uint64_t *pairs, size_t count); /* By the first of each. */
/* Leaves sorted ranges with none that is empty or touches another. Returns how many that makes. */
size_t ranges_join(uint64_t *pairs, size_t count);
void ranges_drop_entries(const char *ranges, size_t size, batch *from);

/* Returns how many bits were set before. */
uint64_t mask_clear(uint8_t *mask, uint64_t first, uint64_t end, const char *ranges, size_t size);
/* `pairs` needs room for one more index than the mask has bits. Returns how many ranges it got. */
uint64_t mask_ranges(const uint8_t *mask, uint64_t first, uint64_t end, uint64_t *pairs);
void mask_set_entries(uint8_t *mask, uint64_t first, uint64_t end, batch *b);

/* `counts` are packed (index, returns) pairs. A table has 16 bits for each index in [first, end). */
void returns_set_entries(const char *counts, size_t size, batch *b);
bool returns_set_table(const char *counts, size_t size, uint8_t *table, uint64_t first, uint64_t end);
/* python: end */

static inline bool mask_has(const uint8_t *mask, uint64_t bit) { return mask[bit / 8] >> (bit % 8) & 1; }
