/* The keys, words and headers that one exchange's bindings name, each with a count of its uses.
 *
 * Only hashes are kept. A collision makes something look named that is not, which costs one more
 * remembered answer and is never wrong.
 * A name has a version, which no name in this process had before. Versions are part of a message's
 * signature (route_signature.h), so renewing a name puts every answer that involved it out of reach. */
#pragma once
#include "bytes.h"

/* python: begin */
/* A kind below these is that of a word at that position in a key. */
enum {
    NAME_KEY = 65536,
    NAME_WORD_ANYWHERE,
    NAME_HEADER,       /* Of which a string or whole number counts only if it is a NAME_FIELD. */
    NAME_SIGN_HEADER,  /* A NAME_HEADER of which any string counts, and whether a whole number is above 0. */
    NAME_FIELD         /* A header's name and value, as they are encoded in a table. */
};

typedef struct {
    uint32_t hash, uses; /* No uses marks a free slot. */
    uint64_t version;
} route_name;

typedef struct {
    route_name *slots;
    uint32_t used, capacity;
    uint64_t anywhere; /* Uses of NAME_WORD_ANYWHERE, to save a look-up where there are none. */
} route_names;

void route_names_free(route_names *n);
void route_names_add(route_names *n, uint32_t kind, const char *text, size_t size);
void route_names_remove(route_names *n, uint32_t kind, const char *text, size_t size);
void route_names_renew(route_names *n, uint32_t kind, const char *text, size_t size);
uint32_t route_names_uses(const route_names *n, uint32_t kind, const char *text, size_t size);
/* python: end */

/* Random at each start, so that no client can choose keys that collide. */
extern uint64_t route_secret[2];

static inline uint64_t route_mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)(a ^ route_secret[0]) * (b ^ route_secret[1]);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t route_hash(const uint8_t *at, size_t size) {
    uint64_t hash = size * 0x9E3779B97F4A7C15u, a = 0, b = 0;
    const uint8_t *end = at + size;
    if (size >= 8) {
        for (; end - at > 16; at += 16) {
            memcpy(&a, at, 8), memcpy(&b, at + 8, 8);
            hash = route_mix(a, b ^ hash);
        }
        memcpy(&a, size > 16 ? end - 16 : at, 8), memcpy(&b, end - 8, 8);
    } else if (size >= 4) {
        memcpy(&a, at, 4), memcpy(&b, end - 4, 4);
    } else if (size) {
        a = (uint64_t)at[0] << 16 | (uint64_t)at[size / 2] << 8 | end[-1];
    }
    return route_mix(a, b ^ hash);
}

static inline uint32_t route_name_hash(uint32_t kind, uint64_t text_hash) {
    return (uint32_t)((text_hash + kind) * 0x9E3779B97F4A7C15u >> 32);
}

/* Where the name is, or would go. The table is not empty. */
static inline route_name *route_names_slot(const route_names *n, uint32_t hash) {
    for (uint32_t at = hash;; at++) {
        route_name *slot = &n->slots[at & (n->capacity - 1)];
        if (!slot->uses || slot->hash == hash) return slot;
    }
}

/* 0 if it is not named. */
static inline uint64_t route_names_version(const route_names *n, uint32_t kind, uint64_t text_hash) {
    return n->used ? route_names_slot(n, route_name_hash(kind, text_hash))->version : 0;
}
