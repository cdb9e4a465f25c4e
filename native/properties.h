/* Checks a content header's property list and notes the attributes that Python decides on. */
#pragma once
#include "message.h"

/* python: begin */
enum { TABLE_DEPTH_MAX = 64 };
typedef enum { PROPERTIES_OK, PROPERTIES_MALFORMED, PROPERTIES_TOO_DEEP } properties_verdict;

typedef struct {
    properties_verdict verdict;
    uint64_t values;    /* At every depth. */
    bool has_more_keys; /* CC or BCC. */
} table_summary;

table_summary table_inspect(const char *table, size_t size);
/* python: end */

/* Adds to head->flags, and sets priority, expiration_ms and properties_size. */
properties_verdict properties_inspect(const uint8_t *properties, size_t size, message_head *head);
/* The offset of the reply-to short string, or 0 if there is none. */
size_t properties_reply_to_at(const uint8_t *properties, size_t size);
