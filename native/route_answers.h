/* A bounded table from strings of bytes to lists of numbers.
 *
 * Once it is past FREE_ENTRY_SIZE, a key gets in only when it is offered a second time, so keys that
 * never come again take no room. Once it is full, a clock hand removes what was not used since it last
 * passed. The hand also creeps on with each addition and removes what has long been idle, since
 * an answer that is forgotten is only put out of reach. */
#pragma once
#include "route_names.h"

/* python: begin */
typedef struct route_answer route_answer;

typedef struct {
    route_answer **buckets;
    uint64_t count, capacity, hand;
    uint64_t size, size_max; /* Bytes. */
    uint64_t finds;          /* The clock by which answers grow idle. */
    uint64_t *offered, offers; /* A Bloom filter of the keys that were turned away lately. */
} route_answers;
/* python: end */

struct route_answer {
    route_answer *next;
    uint64_t found_at;
    uint32_t hash, count;
    uint16_t key_size;
    bool is_used;
    uint8_t kind;       /* The caller's. */
    uint32_t numbers[]; /* The key follows them. */
};

void route_answers_clear(route_answers *t); /* Leaves it empty and usable. */
/* Replaces any answer for that key. May remove others, or turn this one away. */
void route_answers_offer(route_answers *t, const uint8_t *key, size_t key_size, const uint32_t *numbers, uint32_t count,
                         uint8_t kind);
void route_answers_remove_if(route_answers *t, bool (*is_stale)(const route_answer *, const void *), const void *context);

static inline const uint8_t *route_answer_key(const route_answer *a) { return (const uint8_t *)(a->numbers + a->count); }

/* The link to that key's answer, or the end of its chain. The table has buckets. */
static inline route_answer **route_answers_link(route_answers *t, const uint8_t *key, size_t key_size, uint32_t hash) {
    route_answer **link = &t->buckets[hash & (t->capacity - 1)];
    for (route_answer *a; (a = *link); link = &a->next)
        if (a->hash == hash && a->key_size == key_size && !memcmp(route_answer_key(a), key, key_size)) break;
    return link;
}

/* Valid until the table is changed. */
static inline const route_answer *route_answers_find(route_answers *t, const uint8_t *key, size_t key_size) {
    route_answer *a = t->count ? *route_answers_link(t, key, key_size, (uint32_t)route_hash(key, key_size)) : NULL;
    if (a) a->is_used = true, a->found_at = ++t->finds;
    return a;
}
