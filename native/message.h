/* A message: one immutable, reference-counted allocation, private to one process.
 *     | references | head | exchange, key (two short strings) | property flags and list | body |
 * The route and the properties are the publisher's own bytes. `head` and what follows it hold no
 * pointer, so they are copied as they are into rings and files.
 * A huge message lies in a memory file of its own, which another process can map instead of copying it.
 * Each has a private copy of the first page, and so its own count of references. */
#pragma once
#include "bytes.h"

/* python: begin */
enum {
    MESSAGE_PERSISTENT = 1,
    MESSAGE_MANDATORY = 2,
    MESSAGE_IMMEDIATE = 4,
    MESSAGE_USER_ID = 8,
    MESSAGE_MORE_KEYS = 16,     /* It has a CC or BCC header. */
    MESSAGE_DIRECT_REPLY = 32,  /* Its reply-to is the direct reply-to pseudo-queue. */
    MESSAGE_EXPIRES = 64,
    MESSAGE_ODD_EXPIRATION = 128, /* Its expiration is not a short string of digits. */
    MESSAGE_HAS_PRIORITY = 256,
    MESSAGE_DEAD_LETTER = 512,  /* The broker wrote its x-death header. */
    MESSAGE_BLIND_KEYS = 1024,  /* It has a BCC header. */
    MESSAGE_REKEYED = 2048      /* A dead-letter routing key has replaced all its keys, CC too. */
};

typedef struct {
    uint64_t id;            /* The same in every process and queue that holds this publish. */
    uint64_t expiration_ms; /* UINT64_MAX without MESSAGE_EXPIRES. */
    uint32_t body_size;
    uint32_t properties_size;
    uint16_t route_size;
    uint16_t flags;
    uint8_t priority;
    uint8_t unused[3];
} message_head;

typedef struct {
    uint64_t references;
    message_head head;
    uint8_t bytes[];
} message;

uint64_t message_memory(void); /* Bytes in this process's live messages. */
void message_tune_allocator(void);
void message_trim_allocator(void);
/* python: end */

#define MESSAGE_BODY_MAX (512u << 20)
#define MESSAGE_PROPERTIES_MAX (17u << 20) /* The largest frame, and room for the broker's own headers. */

static inline size_t message_size(const message_head *head) {
    return (size_t)head->route_size + head->properties_size + head->body_size;
}
static inline uint8_t *message_properties(message *m) { return m->bytes + m->head.route_size; }
static inline uint8_t *message_body(message *m) { return message_properties(m) + m->head.properties_size; }

uint64_t message_fresh_id(void);
/* One reference, and `bytes` left to the caller. NULL if a size is out of range or memory is short. */
message *message_new(const message_head *head);
void message_free(message *m);

/* The size from which a message is huge. It changes only while there are no messages, for fuzzing. */
extern size_t message_huge_size;
int message_lend(message *m); /* As mapping_lend. -1 unless it is huge and has a file. */
/* The whole message in another process's `file`, which it takes over. NULL if that holds no such message. */
message *message_borrow(const message_head *head, int file);

static inline message *message_share(message *m) {
    if (m) m->references++;
    return m;
}
static inline void message_release(message *m) {
    if (m && --m->references == 0) message_free(m);
}
