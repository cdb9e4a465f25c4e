/* Ordered records between two processes, over one ring each way.
 *     record: | record_head | payload | entries ... |
 *     entry:  | entry_head | message_head | message bytes |     the last two left out for a repeat
 * Records of any size stream through. What does not fit waits in `backlog`, so a sender never blocks.
 * A message that goes to many queues crosses once: the receiver keeps it in a slot until the sender
 * ends its turn with a record that says to forget.
 * A huge message's bytes stay out of the ring: its file goes ahead on `socket`. So it holds up nothing,
 * and no record overtakes another. A link without a socket, as between nodes, carries every byte. */
#pragma once
#include "batch.h"
#include "events.h"
#include "output.h"
#include "ring.h"

#define LINK_PAYLOAD_MAX (256u << 20)
#define LINK_SLOTS 1024
#define LINK_FORGET 0

typedef struct {
    uint32_t operation, payload_size;
    uint64_t count, a, b, c, d;
} record_head;

typedef enum { CARRY_PLAIN, CARRY_AND_KEEP, CARRY_REPEAT, CARRY_FILE, CARRY_FILE_AND_KEEP } carry;

typedef struct {
    uint64_t index, tag, enqueued_ms;
    uint32_t epoch;
    uint16_t returns;
    uint8_t flags, carry;
    uint64_t slot;
} entry_head;

typedef enum { AT_RECORD, AT_PAYLOAD, AT_ENTRY, AT_MESSAGE_HEAD, AT_MESSAGE, AT_FAULT } link_stage;

typedef struct record_link {
    ring in, out;
    output backlog;
    int socket; /* Not owned. -1 for none. */
    /* Messages whose files are on their way, or the memory alarm would see them nowhere. Each `index` is
     * the count of bytes that the other end has read once it has that message. */
    batch in_transit;
    uint64_t source;
    batch *received; /* Not owned. Each record's event counts what was added to it. */
    /* Records of this operation in a row, with entries, the same `a` and no `b`, make one event. */
    uint32_t joinable;

    uint64_t sent_ids[LINK_SLOTS], sent_turns[LINK_SLOTS], turn;
    bool sent_to_keep;

    link_stage stage;
    size_t filled; /* Of the part that this stage reads. */
    record_head record;
    entry_head entry;
    message_head head;
    uint8_t *payload;
    message *message;
    batch entries;
    message *kept[LINK_SLOTS];
    uint16_t kept_slots[LINK_SLOTS];
    size_t kept_count;
} record_link;

/* `memory` holds both rings; the two ends pass opposite values of `first`. `l` starts as zeros. */
bool link_attach(record_link *l, void *memory, size_t size, bool first, int socket, uint64_t source, batch *received);
void link_detach(record_link *l);
/* Empties `entries`, which may be NULL. False, with nothing sent, if one's body is not in memory. */
bool link_send(record_link *l, record_head record, const void *payload, batch *entries);
/* These two return whether the other end must be woken. */
bool link_flush(record_link *l);
bool link_receive(record_link *l, events *found);

bool link_has_work(record_link *l);
/* Asks the other end to wake this one when it has. False if it has already. */
bool link_sleep(record_link *l);
void link_wake(record_link *l);
/* Whether anything that was sent still needs `link_flush`. */
static inline bool link_is_sending(const record_link *l) { return l->backlog.size || l->in_transit.count; }
/* Whether a record has come in part, which means that the other end has more than the ring took. */
static inline bool link_is_midway(const record_link *l) { return l->stage != AT_RECORD || l->filled; }
