/* Ordered records between two processes, over one ring each way.
 *     record: | record_head | payload | entries ... |
 *     entry:  | entry_head | message_head | message bytes |     the last two left out for a repeat
 * Records of any size stream through. What does not fit waits in `backlog`, so a sender never blocks.
 * A message that goes to many queues crosses once: the receiver keeps it in a slot until the sender
 * ends its turn with a record that says to forget. */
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

typedef enum { CARRY_PLAIN, CARRY_AND_KEEP, CARRY_REPEAT } carry;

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
bool link_attach(record_link *l, void *memory, size_t size, bool first, uint64_t source, batch *received);
void link_detach(record_link *l);
/* Empties `entries`, which may be NULL. False, with nothing sent, if one's body is not in memory. */
bool link_send(record_link *l, record_head record, const void *payload, batch *entries);
/* These two return whether the other end must be woken. */
bool link_flush(record_link *l);
bool link_receive(record_link *l, events *found);
