/* A batch is a double-ended queue of entries, and an entry is one message's place in one queue.
 * Every list of messages in the broker is a batch, so Python moves any number with one call.
 *
 * An entry owns one reference to its message. `message` is NULL while the body is only on disk.
 * Taking entries out of the middle (batch_take_tags, batch_take_indexes) leaves holes, which keep
 * their keys for the binary search and are squeezed out once they are the majority. Functions that
 * count positions squeeze first, so no caller sees a hole. Counts past the end are clamped. */
#pragma once
#include "message.h"

/* python: begin */
enum {
    ENTRY_REDELIVERED = 1,
    ENTRY_IN_PERSISTENT = 2, /* Sent to msg_store_persistent. */
    ENTRY_IN_TRANSIENT = 4,  /* Sent to msg_store_transient. */
    ENTRY_HOLE = 128,
    ENTRY_OVERHEAD = 96      /* What an entry and a message's head add to `size`, roughly as in RAM. */
};

typedef struct {
    message *message;
    uint64_t index;       /* Its position in its queue's log. */
    uint64_t tag;         /* The publisher's sequence number, and later the consumer's. */
    uint64_t enqueued_ms; /* Unix time. */
    uint32_t epoch;
    uint32_t size;        /* ENTRY_OVERHEAD + route + properties + body: the unit of credit. */
    uint32_t body_size;
    uint16_t returns;     /* How often consumers gave it back. */
    uint8_t flags;
} entry;

typedef struct {
    uint64_t count, size, body_size; /* Totals over the entries. */
    entry *slots;
    uint64_t capacity, first, holes;
    uint64_t unmerged; /* At the back, from batch_merge_later. */
} batch;

void batch_free(batch *b); /* Leaves it empty and usable. */
uint64_t batch_count(const batch *b);
uint64_t batch_size(const batch *b);
uint64_t batch_body_size(const batch *b);
entry *batch_at(batch *b, uint64_t position); /* NULL past the end. */

/* These work at the front of `from` and the back of `to`, and return the size of what they took. */
uint64_t batch_move(batch *to, batch *from, uint64_t count);
uint64_t batch_copy(batch *to, batch *from, uint64_t position, uint64_t count);
uint64_t batch_drop(batch *from, uint64_t count);
/* Moves to `to`, and keeps copies in `held` (if given) under consecutive tags. */
uint64_t batch_lend(batch *to, batch *held, batch *from, uint64_t count, uint64_t first_tag);

/* Makes the entries new to a queue. Returns the union of their messages' flags. */
unsigned batch_stamp(batch *b, uint64_t first_index, uint32_t epoch, uint64_t now_ms);
/* Sets `flags` on the entries under an index, and adds to their returns. */
void batch_mark(batch *b, uint64_t below_index, unsigned flags, unsigned returns);
/* Copies the entries that no store has and whose message has all of `message_flags`, flagging both. */
uint64_t batch_copy_unstored(batch *to, batch *from, unsigned message_flags, unsigned store_flag);
/* Moves the entries whose priority (`absent` if they have none) is in [lowest, highest]. */
void batch_move_priorities(batch *to, batch *from, unsigned lowest, unsigned highest, unsigned absent);
unsigned batch_top_priority(batch *b, unsigned absent);
void batch_move_flagged(batch *to, batch *from, unsigned message_flags);
void batch_move_returned(batch *to, batch *from, unsigned returns_min);

/* Move [first, end) out of a batch sorted by that key, and return how many. `to` may be NULL. */
uint64_t batch_take_tags(batch *to, batch *from, uint64_t first, uint64_t end);
uint64_t batch_take_indexes(batch *to, batch *from, uint64_t first, uint64_t end);
uint64_t batch_count_below(batch *b, uint64_t index); /* `b` is sorted by index. */
/* Empties `from`, in any order, into `to`, which is sorted by index and stays so. */
void batch_merge(batch *to, batch *from);
/* The same, but done by the next squeeze, so that many small merges cost as much as one. */
void batch_merge_later(batch *to, batch *from);

/* How many entries from the front: have bodies, and fit in `size` (the last may overdraw it); */
uint64_t batch_count_within(batch *b, uint64_t count_max, uint64_t size);
/* rise in index below `end`; */
uint64_t batch_count_rising(batch *b, uint64_t count_max, uint64_t end);
/* it takes to reach `body_size`; */
uint64_t batch_count_covering(batch *b, uint64_t body_size);
/* have bodies, and are all expired or all not. */
uint64_t batch_count_by_expiry(batch *b, uint64_t count_max, uint64_t now_ms, uint64_t ttl_ms, bool expired);
uint64_t batch_first_deadline(batch *b, uint64_t ttl_ms); /* UINT64_MAX for never. */

typedef struct {
    uint64_t count, size, body_size;
} batch_totals;
batch_totals batch_measure(batch *b, unsigned flag);
/* Writes [first, end) pairs that cover the indexes of the entries with `flag`; returns how many pairs.
 * `pairs` has room for one pair an entry. */
uint64_t batch_ranges(batch *b, unsigned flag, uint64_t *pairs);
/* Writes an (index, returns) pair for each of `count` entries, which it has. */
void batch_returns(batch *b, uint64_t position, uint64_t count, uint64_t *pairs);

batch_totals batch_measure_resident(const batch *b); /* The entries that have their bodies. */
void batch_strip(batch *b); /* Lets go of the bodies that a store has. */
/* Gives bodies back from `loaded`, which holds all that the store with `store_flag` has in
 * [first, end). Entries that it should have covered and does not are dropped; returns how many. */
uint64_t batch_fill(batch *b, batch *loaded, unsigned store_flag, uint64_t first, uint64_t end);
/* python: end */

/* Takes over the entry's reference. */
void batch_push(batch *b, const entry *e);
void batch_squeeze(batch *b);
/* Gives one of its entries another message, and takes over that reference. */
void batch_replace(batch *b, entry *e, message *m);
/* Forgets the first `count` entries of a squeezed batch, whose references the caller has taken. */
void batch_forget(batch *b, uint64_t count);

static inline entry *batch_slot(const batch *b, uint64_t position) {
    return &b->slots[(b->first + position) & (b->capacity - 1)];
}

static inline void entry_attach(entry *e, message *m) {
    e->message = m;
    e->size = (uint32_t)(ENTRY_OVERHEAD + message_size(&m->head));
    e->body_size = m->head.body_size;
}
