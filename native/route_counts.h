/* How many messages went to each exchange, and on to each queue: for one channel, or for a worker.
 * It is a hash table that takes no new pair once it has `used_max`, and never moves a count elsewhere. */
#pragma once
#include "bytes.h"

/* python: begin */
enum { COUNT_PUBLISHED = 1, COUNT_CONFIRMED, COUNT_RETURNED, COUNT_DROPPED };

typedef struct {
    uint64_t exchange;
    uint64_t what; /* One of the above, or a queue's id. 0 marks a free slot. */
    uint64_t count;
} route_count;

typedef struct {
    route_count *slots;
    uint32_t used, used_max, capacity;
    bool confirming;
    route_count *unanswered; /* In [first, end), oldest first: the publishes that await a confirm. */
    size_t first, end, unanswered_capacity;
} route_counts;

void route_counts_free(route_counts *c);
void route_counts_clear(route_counts *c); /* What awaits a confirm stays. */
void route_counts_add(route_counts *c, uint64_t exchange, uint64_t what, uint64_t count);
/* The channel's oldest `count` publishes have their confirms. */
void route_counts_answer(route_counts *channel, route_counts *worker, uint64_t count, bool acked);
/* python: end */

void route_counts_await(route_counts *channel, uint64_t exchange, uint64_t count);

/* Where the pair is, or would go. Ids are random, so they need no mixing. */
static inline route_count *route_counts_slot(const route_counts *c, uint64_t exchange, uint64_t what) {
    for (uint64_t at = exchange + what;; at++) {
        route_count *slot = &c->slots[at & (c->capacity - 1)];
        if (!slot->what || (slot->what == what && slot->exchange == exchange)) return slot;
    }
}

/* route_counts_add, with no call for a pair that is there. */
static inline void route_counts_bump(route_counts *c, uint64_t exchange, uint64_t what, uint64_t count) {
    route_count *slot = c->used ? route_counts_slot(c, exchange, what) : NULL;
    if (slot && slot->what) slot->count += count;
    else route_counts_add(c, exchange, what, count);
}
