/* Big-endian integers, and allocation of the small things that we cannot go on without. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline uint16_t load16(const uint8_t *at) { return (uint16_t)(at[0] << 8 | at[1]); }
static inline uint32_t load32(const uint8_t *at) { return (uint32_t)load16(at) << 16 | load16(at + 2); }
static inline uint64_t load64(const uint8_t *at) { return (uint64_t)load32(at) << 32 | load32(at + 4); }

/* Each store returns the address behind what it wrote. */
static inline uint8_t *store_bytes(uint8_t *at, const void *data, size_t size) {
    if (size) memcpy(at, data, size);
    return at + size;
}
static inline uint8_t *store16(uint8_t *at, uint16_t value) {
    return store_bytes(at, &(uint16_t){__builtin_bswap16(value)}, 2);
}
static inline uint8_t *store32(uint8_t *at, uint32_t value) {
    return store_bytes(at, &(uint32_t){__builtin_bswap32(value)}, 4);
}
static inline uint8_t *store64(uint8_t *at, uint64_t value) {
    return store_bytes(at, &(uint64_t){__builtin_bswap64(value)}, 8);
}
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rings and files hold little-endian structs");

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t most(uint64_t a, uint64_t b) { return a > b ? a : b; }

/* Dying is safe: the supervisor restarts the process, and nothing unsynced was confirmed. */
static inline void *or_die(void *allocated) {
    if (!allocated) {
        fputs("leveret: out of memory\n", stderr);
        abort();
    }
    return allocated;
}
