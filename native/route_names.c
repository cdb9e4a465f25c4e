#include "route_names.h"

#include <sys/random.h>

uint64_t route_secret[2];
static uint64_t last_version;

__attribute__((constructor)) static void choose_secret(void) {
    if (getrandom(route_secret, sizeof route_secret, 0) != sizeof route_secret) abort();
}

static route_name *find(const route_names *n, uint32_t kind, const char *text, size_t size) {
    if (!n->used) return NULL;
    route_name *slot = route_names_slot(n, route_name_hash(kind, route_hash((const uint8_t *)text, size)));
    return slot->uses ? slot : NULL;
}

static void resize(route_names *n, uint32_t capacity) {
    route_names old = *n;
    n->slots = or_die(calloc(capacity, sizeof *n->slots));
    n->capacity = capacity;
    for (uint32_t at = 0; at < old.capacity; at++)
        if (old.slots[at].uses) *route_names_slot(n, old.slots[at].hash) = old.slots[at];
    free(old.slots);
}

void route_names_free(route_names *n) {
    free(n->slots);
    *n = (route_names){0};
}

void route_names_add(route_names *n, uint32_t kind, const char *text, size_t size) {
    if (n->used >= n->capacity / 2) resize(n, (uint32_t)most(8, 2 * n->capacity));
    uint32_t hash = route_name_hash(kind, route_hash((const uint8_t *)text, size));
    route_name *slot = route_names_slot(n, hash);
    if (!slot->uses) {
        *slot = (route_name){hash, 0, ++last_version};
        n->used++;
    }
    slot->uses++;
    n->anywhere += kind == NAME_WORD_ANYWHERE;
}

void route_names_remove(route_names *n, uint32_t kind, const char *text, size_t size) {
    route_name *slot = find(n, kind, text, size);
    if (!slot) return;
    n->anywhere -= kind == NAME_WORD_ANYWHERE;
    if (--slot->uses) return;
    *slot = (route_name){0};
    n->used--;
    /* Those behind it may have passed over it, so they are placed again. */
    for (size_t at = (size_t)(slot - n->slots) + 1; (slot = &n->slots[at & (n->capacity - 1)])->uses; at++) {
        route_name moved = *slot;
        *slot = (route_name){0};
        *route_names_slot(n, moved.hash) = moved;
    }
    if (n->capacity > 64 && n->used < n->capacity / 8) resize(n, n->capacity / 2);
}

void route_names_renew(route_names *n, uint32_t kind, const char *text, size_t size) {
    route_name *slot = find(n, kind, text, size);
    if (slot) slot->version = ++last_version;
}

uint32_t route_names_uses(const route_names *n, uint32_t kind, const char *text, size_t size) {
    const route_name *slot = find(n, kind, text, size);
    return slot ? slot->uses : 0;
}
