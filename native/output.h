/* Bytes waiting for a socket or a ring. Small pieces are copied into one buffer. A large piece of a
 * message is spliced in by reference instead. An empty output holds no memory. */
#pragma once
#include <sys/uio.h>

#include "message.h"

#define SPLICE_MIN 4096

typedef struct {
    uint64_t position; /* It goes before this copied byte, counted from the first ever copied. */
    message *owner;
    const uint8_t *at;
    size_t size;
} output_splice;

typedef struct {
    uint64_t size; /* All that waits. */
    uint8_t *buffer;
    size_t start, end, capacity, capacity_hint;
    uint64_t start_position;
    output_splice *splices;
    size_t splices_start, splices_end, splices_capacity;
} output;

void output_grow(output *out, size_t size);

/* Room for `size` more bytes, which the caller must fill. */
static inline uint8_t *output_claim(output *out, size_t size) {
    if (out->end + size > out->capacity) output_grow(out, size);
    out->end += size;
    out->size += size;
    return out->buffer + out->end - size;
}

/* With an owner, `data` lies in that message and need not be copied. */
void output_add(output *out, const void *data, size_t size, message *owner);
int output_peek(const output *out, struct iovec *pieces, int count_max);
void output_consume(output *out, uint64_t size);
