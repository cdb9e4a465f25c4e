/* A message's signature: all of it that the exchanges on its way can read, and no more.
 * Messages with one signature go to the same queues, so one remembered answer serves them all.
 *
 * A key, word or header value that no binding names leaves only a mark. With the binding `eu.*.sold`,
 * the keys eu.1.sold and eu.2.sold have one signature, and so have us.1.sold and uk.2.sold.
 * Python says what is read and what is named. Nothing here knows what matches. */
#pragma once
#include "message.h"
#include "route_names.h"

/* python: begin */
enum { READERS_MAX = 16 };

typedef struct {
    uint64_t id; /* The exchange's, in route_counts. */
    uint64_t messages_in, messages_out;
} tally;

/* The names of the exchanges that read one part of a message. Not owned. */
typedef struct {
    uint32_t count;
    route_names *names[READERS_MAX];
} route_readers;

/* What an exchange and those behind it read. Answers point at it, so it is used again and never freed. */
typedef struct {
    uint64_t id; /* Never used twice, and 0 once nothing below is valid. */
    tally *counts;
    bool whole_key;
    route_readers keys, words, headers;
} route_reading;
/* python: end */

enum { SIGNATURE_MAX = 4096 };

typedef struct {
    size_t size; /* Above SIGNATURE_MAX if the message has none. */
    uint8_t bytes[SIGNATURE_MAX];
} signature;

/* `scope` is part of it where the answer includes a right: that to use the key, or the user-id. */
bool route_sign(signature *s, const route_reading *reading, uint64_t scope, bool key_is_checked, message *m);

/* If not, it depends on the exchange and the key alone. */
static inline bool route_signs_properties(const route_reading *reading, const message *m) {
    return reading->headers.count || m->head.flags & (MESSAGE_USER_ID | MESSAGE_MORE_KEYS);
}
