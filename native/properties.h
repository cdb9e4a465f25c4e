/* Checks a content header's property list and notes the attributes that Python decides on. */
#pragma once
#include "fields.h"
#include "message.h"

/* python: begin */
enum { TABLE_DEPTH_MAX = 64 };
typedef enum { PROPERTIES_OK, PROPERTIES_MALFORMED, PROPERTIES_TOO_DEEP } properties_verdict;

typedef struct {
    properties_verdict verdict;
    uint64_t values;   /* At every depth. */
    unsigned key_flags; /* MESSAGE_MORE_KEYS and MESSAGE_BLIND_KEYS. */
} table_summary;

table_summary table_inspect(const char *table, size_t size);
/* python: end */

/* Bits of the property flags. */
enum {
    PROPERTY_HEADERS = 13, PROPERTY_DELIVERY_MODE = 12, PROPERTY_PRIORITY = 11, PROPERTY_REPLY_TO = 9,
    PROPERTY_EXPIRATION = 8, PROPERTY_TIMESTAMP = 6, PROPERTY_USER_ID = 4, PROPERTY_LAST = 2
};

/* Adds to head->flags, and sets priority, expiration_ms and properties_size. */
properties_verdict properties_inspect(const uint8_t *properties, size_t size, message_head *head);
/* A property's bytes, without their length. `at` is NULL if it is absent. */
cursor properties_find(const uint8_t *properties, size_t size, int property);
/* Where a property begins, or would. The list has passed properties_inspect. */
size_t properties_offset(const uint8_t *properties, size_t size, int property);
/* The offset of the reply-to short string, or 0 if there is none. */
size_t properties_reply_to_at(const uint8_t *properties, size_t size);

/* Offsets into a property list. The value begins with its type letter, and ends with the field. */
typedef struct {
    bool has_table;
    size_t table, field, value, end;
} header_place;

/* Finds the first header of that name. Without one, the place is empty and where a new last one would go. */
header_place properties_find_header(const uint8_t *properties, size_t size, const char *name);
