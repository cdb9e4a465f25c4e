#include "route_answers.h"

#define FREE_ENTRY_SIZE (1u << 20)
#define IDLE_FINDS (1u << 24)
#define OFFERED_BITS (1u << 23)
#define OFFERS_MAX (OFFERED_BITS / 16) /* At most one new key in seventy then passes for a repeated one. */
#define OVERHEAD 32                    /* The allocator's, and the buckets'. */

static size_t size_for(size_t key_size, uint32_t count) {
    return sizeof(route_answer) + count * sizeof(uint32_t) + key_size;
}

static void unlink_answer(route_answers *t, route_answer **link) {
    route_answer *a = *link;
    *link = a->next;
    t->size -= OVERHEAD + size_for(a->key_size, a->count);
    t->count--;
    free(a);
}

void route_answers_remove_if(route_answers *t, bool (*is_stale)(const route_answer *, const void *), const void *context) {
    for (uint64_t at = 0; at < t->capacity; at++)
        for (route_answer **link = &t->buckets[at]; *link;) {
            if (!is_stale || is_stale(*link, context)) unlink_answer(t, link);
            else link = &(*link)->next;
        }
}

void route_answers_clear(route_answers *t) {
    route_answers_remove_if(t, NULL, NULL);
    free(t->buckets);
    free(t->offered);
    *t = (route_answers){.size_max = t->size_max};
}

static bool was_offered(route_answers *t, uint64_t hash) {
    if (!t->offered) t->offered = or_die(calloc(1, OFFERED_BITS / 8));
    uint64_t *word = &t->offered[hash % (OFFERED_BITS / 64)];
    uint64_t bits = 1ull << (hash >> 58) | 1ull << (hash >> 52 & 63) | 1ull << (hash >> 46 & 63);
    if ((*word & bits) == bits) return true;
    if (++t->offers % OFFERS_MAX == 0) memset(t->offered, 0, OFFERED_BITS / 8);
    *word |= bits;
    return false;
}

static void advance_hand(route_answers *t, bool needs_room) {
    for (route_answer **link = &t->buckets[t->hand++ & (t->capacity - 1)], *a; (a = *link);) {
        if ((needs_room && !a->is_used) || t->finds - a->found_at > IDLE_FINDS) {
            unlink_answer(t, link);
        } else {
            a->is_used &= !needs_room;
            link = &a->next;
        }
    }
}

static void grow(route_answers *t) {
    route_answers old = *t;
    t->capacity = most(64, 2 * old.capacity);
    t->buckets = or_die(calloc(t->capacity, sizeof *t->buckets));
    for (uint64_t at = 0; at < old.capacity; at++)
        for (route_answer *a = old.buckets[at], *next; a; a = next) {
            route_answer **bucket = &t->buckets[a->hash & (t->capacity - 1)];
            next = a->next;
            a->next = *bucket;
            *bucket = a;
        }
    free(old.buckets);
}

void route_answers_offer(route_answers *t, const uint8_t *key, size_t key_size, const uint32_t *numbers, uint32_t count,
                         uint8_t kind) {
    uint64_t hash = route_hash(key, key_size);
    size_t size = size_for(key_size, count);
    if (t->count >= t->capacity) grow(t);
    route_answer **link = route_answers_link(t, key, key_size, (uint32_t)hash);
    if (*link) unlink_answer(t, link);
    else if (t->size > least(FREE_ENTRY_SIZE, t->size_max / 2) && !was_offered(t, hash)) return;
    if (OVERHEAD + size > t->size_max / 4) return;
    for (int step = 0; step < 4; step++) advance_hand(t, false);
    while (t->size + OVERHEAD + size > t->size_max) advance_hand(t, true);

    route_answer **bucket = &t->buckets[hash & (t->capacity - 1)], *a = or_die(malloc(size));
    *a = (route_answer){*bucket, t->finds, (uint32_t)hash, count, (uint16_t)key_size, false, kind};
    store_bytes(store_bytes((uint8_t *)a->numbers, numbers, count * sizeof *numbers), key, key_size);
    *bucket = a;
    t->size += OVERHEAD + size;
    t->count++;
}
