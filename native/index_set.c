#include "index_set.h"

typedef struct {
    uint64_t first, end;
} index_range;

typedef struct {
    uint64_t index, returns;
} return_count;

#define EACH_PACKED(type, item, packed, size) \
    type item; \
    for (size_t at = 0; at + sizeof item <= (size) && memcpy(&item, (packed) + at, sizeof item); at += sizeof item)

uint64_t ranges_next(const char *ranges, size_t size, uint64_t from) {
    uint64_t next = UINT64_MAX;
    EACH_PACKED(index_range, range, ranges, size)
        if (most(range.first, from) < range.end) next = least(next, most(range.first, from));
    return next;
}

uint64_t ranges_end(const char *ranges, size_t size) {
    uint64_t end = 0;
    EACH_PACKED(index_range, range, ranges, size) end = most(end, range.end);
    return end;
}

void ranges_drop_entries(const char *ranges, size_t size, batch *from) {
    EACH_PACKED(index_range, range, ranges, size) batch_take_indexes(NULL, from, range.first, range.end);
}

uint64_t mask_clear(uint8_t *mask, uint64_t first, uint64_t end, const char *ranges, size_t size) {
    uint64_t cleared = 0;
    EACH_PACKED(index_range, range, ranges, size) {
        if (range.end <= first) continue;
        for (uint64_t bit = most(range.first, first) - first, stop = least(range.end, end) - first; bit < stop;) {
            unsigned width = (unsigned)least(8 - bit % 8, stop - bit), bits = ((1u << width) - 1) << (bit % 8);
            cleared += (uint64_t)__builtin_popcount(mask[bit / 8] & bits);
            mask[bit / 8] &= (uint8_t)~bits;
            bit += width;
        }
    }
    return cleared;
}

uint64_t mask_ranges(const uint8_t *mask, uint64_t first, uint64_t end, uint64_t *pairs) {
    uint64_t edges = 0;
    for (uint64_t index = first; index < end; index++)
        if (mask_has(mask, index - first) != edges % 2) pairs[edges++] = index;
    if (edges % 2) pairs[edges++] = end;
    return edges / 2;
}

void mask_set_entries(uint8_t *mask, uint64_t first, uint64_t end, batch *b) {
    for (uint64_t i = batch_count_below(b, first); i < b->count && batch_slot(b, i)->index < end; i++) {
        uint64_t bit = batch_slot(b, i)->index - first;
        mask[bit / 8] |= (uint8_t)(1u << bit % 8);
    }
}

void returns_set_entries(const char *counts, size_t size, batch *b) {
    EACH_PACKED(return_count, count, counts, size) {
        entry *e = batch_at(b, batch_count_below(b, count.index));
        if (e && e->index == count.index) e->returns = (uint16_t)least(count.returns, UINT16_MAX);
    }
}

bool returns_set_table(const char *counts, size_t size, uint8_t *table, uint64_t first, uint64_t end) {
    bool any = false;
    EACH_PACKED(return_count, count, counts, size) {
        if (count.index < first || count.index >= end) continue;
        store16(table + 2 * (count.index - first), (uint16_t)least(count.returns, UINT16_MAX));
        any = true;
    }
    return any;
}
