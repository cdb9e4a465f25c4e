#include "broadcast.h"

#include <stdatomic.h>

uint64_t broadcast_end(void *memory) { return atomic_load((_Atomic uint64_t *)memory); }

void broadcast_write(void *memory, size_t capacity, const char *bytes, size_t size) {
    uint8_t *data = (uint8_t *)memory + BROADCAST_HEAD_SIZE;
    uint64_t end = broadcast_end(memory);
    size_t offset = end % capacity, before_wrap = least(size, capacity - offset);
    memcpy(data + offset, bytes, before_wrap);
    memcpy(data, bytes + before_wrap, least(size - before_wrap, offset));
    atomic_store((_Atomic uint64_t *)memory, end + size);
}

void broadcast_read(void *memory, size_t capacity, uint64_t position, char *bytes, size_t size) {
    const uint8_t *data = (uint8_t *)memory + BROADCAST_HEAD_SIZE;
    size_t offset = position % capacity, before_wrap = least(size, capacity - offset);
    memcpy(bytes, data + offset, before_wrap);
    memcpy(bytes + before_wrap, data, least(size - before_wrap, offset));
}
