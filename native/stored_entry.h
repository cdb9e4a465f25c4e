/* Entries as records, in the journal and in index segments.
 *     entry:      | log | index | enqueued_ms | epoch | returns | 0 | message head | message bytes |
 *     reference:  | the same fields                                 | message head | file | offset | CRC | 0 |
 * Inside the store, an entry whose message is in an .rdq file has ENTRY_IS_REFERENCE. It keeps its
 * real sizes, and its `message` is a stand-in whose bytes are the body_reference. */
#pragma once
#include "batch.h"
#include "record_file.h"

/* python: begin */
enum { ENTRY_HELD = 32, ENTRY_IS_REFERENCE = 64 }; /* Every entry inside the store is HELD. */

/* Flags the entries as held. Returns an index above them all, or 0 unless they have their
 * messages and their indexes rise. */
uint64_t stored_admit(batch *b);
void stored_hand_out(batch *b, unsigned store_flag);
uint64_t stored_size(batch *b); /* Of their records. */
/* How many entries from the front are below `end` and fit `size` as records; the last may overdraw it. */
uint64_t stored_count_within(batch *b, uint64_t end, uint64_t size);
void stored_append(appender *a, uint64_t log, batch *b);

/* Reads the next record. If it is an entry, it goes to `to` with those of the same log that follow
 * it in rising order in the same aligned `span` of indexes, up to about `size` bytes. The kind is
 * then STORED_ENTRY, and `found` gives the offset and size of them all. */
stored_kind stored_read_run(file_reader *r, stored_record *found, batch *to, uint64_t *log, uint64_t span,
                            uint64_t size);

typedef struct {
    uint64_t log, first, end;  /* What the chunk covers. */
    const uint8_t *live;       /* Its mask. */
    const uint8_t *returns;    /* Its table of returns, or NULL. */
    uint64_t from, until;      /* The indexes wanted. `until` comes back lower if a limit was met. */
    uint64_t count, size;      /* The limits. */
} chunk_query;

/* Loads live entries, and leaves the reader at the first one that it did not take. */
void stored_read_chunk(file_reader *r, chunk_query *query, batch *to);
/* python: end */

typedef struct {
    message_head head;
    uint64_t file, offset;
    uint32_t crc, unused;
} body_reference;

static inline const body_reference *entry_reference(const entry *e) {
    return e->flags & ENTRY_IS_REFERENCE ? (const body_reference *)(const void *)e->message->bytes : NULL;
}
/* Overwrites e->message without releasing it. */
void entry_refer(entry *e, const body_reference *reference);
