/* A byte stream in shared memory, for one writing and one reading process.
 *     | head | tail | reader sleeps | writer sleeps | data ... |     a cache line for each field
 * head and tail count bytes and only grow, with tail <= head <= tail + capacity. Only the writer
 * stores head and only the reader stores tail. Fresh memory is all zeros, which is an empty ring.
 * Ordering: the writer copies, then stores head; the reader loads head, then copies. A writer
 * killed in mid-copy has therefore published nothing. tail is paired the same way.
 * Sleeping: a side stores its flag and then looks at the other's counter; the other stores its
 * counter and then looks at the flag. Both are sequentially consistent, so no wake-up is missed.
 * Neither side trusts the other's counter for its own memory safety. */
#pragma once
#include <stdatomic.h>

#include "bytes.h"

typedef struct {
    _Alignas(64) _Atomic uint64_t head;
    _Alignas(64) _Atomic uint64_t tail;
    _Alignas(64) _Atomic uint32_t reader_sleeps;
    _Alignas(64) _Atomic uint32_t writer_sleeps;
    _Alignas(64) uint8_t data[];
} ring_memory;

/* One side's private view. */
typedef struct {
    ring_memory *memory;
    bool writes;
    uint64_t capacity, offset;
    uint64_t position, published; /* This side's counter, and what the other has been shown of it. */
    uint64_t available;           /* To read, or free to write, as of the last look. */
} ring;

bool ring_attach(ring *r, void *memory, size_t size, bool writes); /* False if too small or misaligned. */
uint64_t ring_look(ring *r); /* Updates and returns `available`. */
bool ring_publish(ring *r);  /* True if the other side sleeps and must be woken. */
void ring_sleep(ring *r);    /* Asks to be woken. The caller must then look once more. */
void ring_wake(ring *r);

/* Steps over at most `size` bytes that lie in one piece, and returns how many. */
static inline size_t ring_step(ring *r, size_t size, uint8_t **at) {
    size = least(size, least(r->available, r->capacity - r->offset));
    *at = r->memory->data + r->offset;
    r->offset = r->offset + size == r->capacity ? 0 : r->offset + size;
    r->position += size;
    r->available -= size;
    return size;
}

/* Both copy as much as `available` allows, and return how much. */
static inline size_t ring_write(ring *r, const void *data, size_t size) {
    size_t done = 0, step;
    for (uint8_t *at; done < size && (step = ring_step(r, size - done, &at)); done += step)
        memcpy(at, (const uint8_t *)data + done, step);
    return done;
}

static inline size_t ring_read(ring *r, void *data, size_t size) {
    size_t done = 0, step;
    for (uint8_t *at; done < size && (step = ring_step(r, size - done, &at)); done += step)
        memcpy((uint8_t *)data + done, at, step);
    return done;
}
