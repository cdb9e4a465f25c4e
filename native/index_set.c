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

/* Stable, and linear: one pass for each byte in which the first numbers differ. */
void pairs_sort(uint64_t *pairs, size_t count) {
    index_range *items = (index_range *)pairs;
    uint64_t differing = 0;
    bool is_sorted = true;
    for (size_t i = 1; i < count; i++) {
        differing |= items[i].first ^ items[0].first;
        is_sorted &= items[i - 1].first <= items[i].first;
    }
    if (is_sorted) return;
    index_range *spare = or_die(malloc(count * sizeof *spare)), *from = items, *to = spare;
    for (unsigned shift = 0; shift < 64; shift += 8) {
        if (!(uint8_t)(differing >> shift)) continue;
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++) starts[(uint8_t)(from[i].first >> shift) + 1]++;
        for (size_t digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++) to[starts[(uint8_t)(from[i].first >> shift)]++] = from[i];
        index_range *filled = to;
        to = from;
        from = filled;
    }
    if (from != items) memcpy(items, from, count * sizeof *items);
    free(spare);
}

size_t ranges_join(uint64_t *pairs, size_t count) {
    index_range *ranges = (index_range *)pairs;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (ranges[i].first >= ranges[i].end) continue;
        if (kept && ranges[i].first <= ranges[kept - 1].end)
            ranges[kept - 1].end = most(ranges[kept - 1].end, ranges[i].end);
        else ranges[kept++] = ranges[i];
    }
    return kept;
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
