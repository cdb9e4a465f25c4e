#include "key_index.h"

#include "properties.h"

#define DURABLE (1ull << 63) /* Above every index. */
#define SLOTS 170
#define SLOTS_USED_MAX 150
#define SLOTS_KEPT_MAX 110 /* A page that has more after a sweep is split. */

typedef struct {
    uint64_t high, low; /* `low` is odd, or 0 for none. */
} digest;

typedef struct {
    digest key;
    uint64_t index;
} slot;

struct key_page {
    uint64_t depth, used; /* All its keys have the same lowest `depth` bits of `high`. */
    slot slots[SLOTS];
};
_Static_assert(sizeof(key_page) == KEY_PAGE_SIZE, "pages are paged out whole");

struct live_word {
    uint64_t name, mask; /* The name is 1 + index / 64, or 0 for none. */
};

static inline uint64_t rotate(uint64_t value, unsigned bits) { return value << bits | value >> (64 - bits); }

static inline void sip_rounds(uint64_t v[4], int rounds) {
    while (rounds--) {
        v[0] += v[1], v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0], v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3], v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2], v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

static digest sip_hash(const uint64_t secret[2], const uint8_t *data, size_t size) {
    uint64_t v[4] = {secret[0] ^ 0x736f6d6570736575, secret[1] ^ 0x646f72616e646f6d ^ 0xee,
                     secret[0] ^ 0x6c7967656e657261, secret[1] ^ 0x7465646279746573};
    for (size_t at = 0; at <= size; at += 8) {
        uint64_t word = size - at < 8 ? (uint64_t)size << 56 : 0;
        memcpy(&word, data + at, least(8, size - at));
        v[3] ^= word;
        sip_rounds(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xee;
    sip_rounds(v, 4);
    uint64_t high = v[0] ^ v[1] ^ v[2] ^ v[3];
    v[1] ^= 0xdd;
    sip_rounds(v, 4);
    return (digest){high, (v[0] ^ v[1] ^ v[2] ^ v[3]) | 1};
}

/* Client libraries choose an integer's width as they like, so all widths are one type. A void is no key. */
static digest key_of(const key_index *k, const entry *e) {
    if (!e || !e->message) return (digest){0};
    const uint8_t *properties = message_properties(e->message);
    header_place place = properties_find_header(properties, e->message->head.properties_size, k->header);
    const uint8_t *value = properties + place.value;
    size_t size = place.end - place.value;
    if (size < 2) return (digest){0};
    if (!strchr("bBsuIilL", *value)) return sip_hash(k->secret, value, size);
    uint8_t widened[9] = {'l'};
    if (strchr("bsI", *value) && value[1] & 0x80) memset(widened + 1, 0xff, 8);
    memcpy(widened + sizeof widened - (size - 1), value + 1, size - 1);
    return sip_hash(k->secret, widened, sizeof widened);
}

static bool same(digest a, digest b) { return a.high == b.high && a.low == b.low; }

/* The word with this name, or the free place for it. */
static live_word *find_word(const key_index *k, uint64_t name) {
    uint64_t at = (name ^ name >> 26) * 0x9e3779b97f4a7c15 >> 32;
    for (;; at++) {
        live_word *word = &k->live[at & (k->live_capacity - 1)];
        if (word->name == name || !word->name) return word;
    }
}

bool key_index_has(const key_index *k, uint64_t index) {
    return k->count && find_word(k, 1 + index / 64)->mask >> index % 64 & 1;
}

static void rebuild_live(key_index *k) {
    live_word *old = k->live;
    uint64_t old_capacity = k->live_capacity;
    k->live_used = 0;
    for (uint64_t i = 0; i < old_capacity; i++) k->live_used += old[i].mask != 0;
    for (k->live_capacity = 8; k->live_capacity < 3 * k->live_used;) k->live_capacity *= 2;
    k->live = or_die(calloc(k->live_capacity, sizeof *old));
    for (uint64_t i = 0; i < old_capacity; i++)
        if (old[i].mask) *find_word(k, old[i].name) = old[i];
    free(old);
}

static void set_live(key_index *k, uint64_t index) {
    if (4 * k->live_used >= 3 * k->live_capacity) rebuild_live(k);
    live_word *word = find_word(k, 1 + index / 64);
    k->live_used += !word->name;
    k->count += !(word->mask >> index % 64 & 1);
    *word = (live_word){1 + index / 64, word->mask | 1ull << index % 64};
}

static void clear_live(key_index *k, live_word *word, uint64_t bits) {
    k->count -= (uint64_t)__builtin_popcountll(word->mask & bits);
    word->mask &= ~bits;
}

static key_page *page_of(const key_index *k, digest key) {
    return k->directory[key.high & ((1ull << k->depth) - 1)];
}

/* The slot with this key, or the free one for it. */
static slot *find_slot(key_page *page, digest key) {
    for (uint64_t at = key.low >> 32;; at++) {
        slot *found = &page->slots[at % SLOTS];
        if (!found->key.low || same(found->key, key)) return found;
    }
}

static slot *find_live(const key_index *k, digest key) {
    if (!key.low || !k->count) return NULL;
    slot *found = find_slot(page_of(k, key), key);
    return found->key.low && key_index_has(k, found->index & ~DURABLE) ? found : NULL;
}

static void put(key_index *k, slot added) {
    key_page *page = page_of(k, added.key);
    slot *place = find_slot(page, added.key);
    page->used += !place->key.low;
    *place = added;
}

static key_page *fresh_page(key_index *k, uint64_t depth) {
    key_page *page = memset(k->spare, 0, sizeof *page);
    k->spare += sizeof *page;
    k->spare_pages--;
    page->depth = depth;
    return page;
}

static void split(key_index *k, key_page *page, digest member) {
    uint64_t size = 1ull << k->depth, bit = 1ull << page->depth;
    if (bit == size) {
        k->directory = or_die(realloc(k->directory, 2 * size * sizeof *k->directory));
        memcpy(k->directory + size, k->directory, size * sizeof *k->directory);
        size *= 2;
        k->depth++;
    }
    key_page *sibling = fresh_page(k, ++page->depth);
    for (uint64_t at = (member.high & (bit - 1)) | bit; at < size; at += 2 * bit) k->directory[at] = sibling;
}

static void make_room(key_index *k, key_page *page) {
    slot kept[SLOTS];
    size_t count = 0;
    for (slot *one = page->slots; one < page->slots + SLOTS; one++)
        if (one->key.low && key_index_has(k, one->index & ~DURABLE)) kept[count++] = *one;
    *page = (key_page){.depth = page->depth};
    if (count > SLOTS_KEPT_MAX) split(k, page, kept[0].key);
    while (count) put(k, kept[--count]);
}

void key_index_clear(key_index *k) {
    free(k->directory);
    free(k->live);
    *k = (key_index){.header = k->header, .secret = {k->secret[0], k->secret[1]}};
}

uint64_t key_index_count_new(key_index *k, batch *messages, uint64_t count_max) {
    if (find_live(k, key_of(k, batch_at(messages, 0)))) return 0;
    count_max = least(count_max, messages->count);
    if (count_max < 2) return count_max;
    digest *seen = or_die(calloc(2 * count_max, sizeof *seen));
    uint64_t count = 0;
    for (; count < count_max; count++) {
        digest key = key_of(k, batch_slot(messages, count));
        if (!key.low) continue;
        uint64_t at = key.high % (2 * count_max);
        while (seen[at].low && !same(seen[at], key)) at = (at + 1) % (2 * count_max);
        if (seen[at].low || find_live(k, key)) break;
        seen[at] = key;
    }
    free(seen);
    return count;
}

key_original key_index_find(key_index *k, batch *messages) {
    const entry *e = batch_at(messages, 0);
    const slot *found = find_live(k, key_of(k, e));
    if (!found) return (key_original){0};
    return (key_original){true, found->index & DURABLE, e->message->head.flags & MESSAGE_PERSISTENT,
                          found->index & ~DURABLE};
}

void key_index_mark_durable(key_index *k, batch *messages) {
    slot *found = find_live(k, key_of(k, batch_at(messages, 0)));
    if (found) found->index |= DURABLE;
}

uint64_t key_index_add(key_index *k, batch *entries, uint64_t position) {
    for (const entry *e; (e = batch_at(entries, position)); position++) {
        digest key = key_of(k, e);
        if (!key.low) continue;
        while (!k->directory || page_of(k, key)->used == SLOTS_USED_MAX) {
            if (!k->spare_pages) return position;
            if (k->directory) make_room(k, page_of(k, key));
            else *(k->directory = or_die(malloc(sizeof *k->directory))) = fresh_page(k, 0);
        }
        put(k, (slot){key, e->index | (e->flags & ENTRY_IN_PERSISTENT ? DURABLE : 0)});
        set_live(k, e->index);
    }
    return position;
}

void key_index_remove(key_index *k, batch *entries) {
    const entry *e;
    for (uint64_t i = 0; k->count && (e = batch_at(entries, i)); i++)
        clear_live(k, find_word(k, 1 + e->index / 64), 1ull << e->index % 64);
}

void key_index_remove_range(key_index *k, uint64_t first, uint64_t end) {
    for (live_word *word = k->live; word && word < k->live + k->live_capacity; word++) {
        uint64_t base = (word->name - 1) * 64;
        if (!word->mask || base + 64 <= first || base >= end) continue;
        uint64_t from_first = first > base ? ~0ull << (first - base) : ~0ull;
        clear_live(k, word, from_first & (end < base + 64 ? (1ull << (end - base)) - 1 : ~0ull));
    }
}
