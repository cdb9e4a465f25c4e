/* Reads AMQP's strings and field values from bytes that may end anywhere. */
#pragma once
#include "bytes.h"

typedef struct {
    const uint8_t *at, *end;
} cursor;

/* Moves `size` bytes from the front of `from` to `part`. */
static inline bool cut(cursor *from, size_t size, cursor *part) {
    if (size > (size_t)(from->end - from->at)) return false;
    *part = (cursor){from->at, from->at + size};
    from->at += size;
    return true;
}

static inline bool cut_short(cursor *from, cursor *part) { return cut(from, 1, part) && cut(from, *part->at, part); }
static inline bool cut_long(cursor *from, cursor *part) {
    return cut(from, 4, part) && cut(from, load32(part->at), part);
}

static inline bool spells(cursor text, const char *word) {
    return (size_t)(text.end - text.at) == strlen(word) && !memcmp(text.at, word, strlen(word));
}

static inline int fixed_width(uint8_t type) {
    switch (type) {
    case 'V': return 0;
    case 't': case 'b': case 'B': return 1;
    case 's': case 'u': return 2;
    case 'I': case 'i': case 'f': return 4;
    case 'D': return 5;
    case 'l': case 'L': case 'd': case 'T': return 8;
    default: return -1;
    }
}

/* Gives the value without its type letter or length. */
static inline bool cut_value(cursor *from, cursor *value) {
    if (!cut(from, 1, value)) return false;
    int width = fixed_width(*value->at);
    return width < 0 ? cut_long(from, value) : cut(from, (size_t)width, value);
}
