#include "route_counts.h"

void route_counts_free(route_counts *c) {
    free(c->slots);
    free(c->unanswered);
}

void route_counts_clear(route_counts *c) {
    free(c->slots);
    c->slots = NULL;
    c->used = c->capacity = 0;
}

static void grow(route_counts *c) {
    route_count *old = c->slots;
    uint32_t old_capacity = c->capacity;
    c->capacity = (uint32_t)most(8, 2 * old_capacity);
    c->slots = or_die(calloc(c->capacity, sizeof *c->slots));
    for (uint32_t i = 0; i < old_capacity; i++)
        if (old[i].what) *route_counts_slot(c, old[i].exchange, old[i].what) = old[i];
    free(old);
}

void route_counts_add(route_counts *c, uint64_t exchange, uint64_t what, uint64_t count) {
    if (2 * c->used >= c->capacity && c->used < c->used_max) grow(c);
    route_count *slot = route_counts_slot(c, exchange, what);
    if (!slot->what) {
        if (c->used == c->used_max) return;
        c->used++;
        *slot = (route_count){exchange, what, 0};
    }
    slot->count += count;
}

void route_counts_await(route_counts *c, uint64_t exchange, uint64_t count) {
    if (c->end > c->first && c->unanswered[c->end - 1].exchange == exchange) {
        c->unanswered[c->end - 1].count += count;
        return;
    }
    if (c->end == c->unanswered_capacity) {
        c->end -= c->first;
        if (c->end) memmove(c->unanswered, c->unanswered + c->first, c->end * sizeof *c->unanswered);
        c->first = 0;
        c->unanswered_capacity = 2 * c->end + 2;
        c->unanswered = or_die(realloc(c->unanswered, c->unanswered_capacity * sizeof *c->unanswered));
    }
    c->unanswered[c->end++] = (route_count){exchange, COUNT_CONFIRMED, count};
}

void route_counts_answer(route_counts *channel, route_counts *worker, uint64_t count, bool acked) {
    while (count && channel->first < channel->end) {
        route_count *oldest = &channel->unanswered[channel->first];
        uint64_t part = least(count, oldest->count);
        if (acked) {
            route_counts_add(channel, oldest->exchange, COUNT_CONFIRMED, part);
            route_counts_add(worker, oldest->exchange, COUNT_CONFIRMED, part);
        }
        count -= part;
        if (!(oldest->count -= part)) channel->first++;
    }
    if (channel->first == channel->end) channel->first = channel->end = 0;
}
