/* Which entry of a queue has which value of a header. Python decides what a repeat means.
 *
 * A value is known by its 128-bit SipHash under a secret key, so no client can make two collide. The hashes
 * lie in pages of 4 KiB that split one at a time (extendible hashing), so no insertion takes long. The pages
 * are Python's memory, which it may page out. An entry that leaves only clears its bit in `live`, and its
 * slot is swept away when its page is next full. */
#pragma once
#include "batch.h"

/* python: begin */
enum { KEY_PAGE_SIZE = 4096 };

typedef struct key_page key_page;
typedef struct live_word live_word;

typedef struct {
    const char *header; /* Not owned. */
    uint64_t secret[2];
    uint64_t count; /* Of live keys. */
    key_page **directory;
    unsigned depth;
    uint8_t *spare; /* Not owned: room for `spare_pages` more pages. */
    uint64_t spare_pages;
    live_word *live; /* A hash table of bit masks, one for each 64 indexes. */
    uint64_t live_capacity, live_used;
} key_index;

typedef struct {
    bool found, is_durable; /* Its entry was flagged ENTRY_IN_PERSISTENT. */
    bool repeat_is_persistent;
    uint64_t index;
} key_original;

void key_index_clear(key_index *k); /* Lets go of its pages too. */
/* How many from the front repeat neither a live key nor each other. */
uint64_t key_index_count_new(key_index *k, batch *messages, uint64_t count_max);
key_original key_index_find(key_index *k, batch *messages); /* For the first. */
void key_index_mark_durable(key_index *k, batch *messages); /* Likewise. */
/* Returns the position that it reached, which is short of the end if it needs more spare pages. */
uint64_t key_index_add(key_index *k, batch *entries, uint64_t position);
void key_index_remove(key_index *k, batch *entries);
void key_index_remove_range(key_index *k, uint64_t first, uint64_t end);
bool key_index_has(const key_index *k, uint64_t index);
/* python: end */
