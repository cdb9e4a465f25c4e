/* Takes a fuzzer's bytes apart. Past their end, every number is 0. */
#pragma once
#include "batch.h"
#include "crc32c.h"

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), abort()))

typedef struct {
    const uint8_t *at;
    size_t left;
} input;

/* Returns how many bytes there were. */
static inline size_t take_bytes(input *in, size_t size, const uint8_t **bytes) {
    size = least(size, in->left);
    *bytes = in->at;
    in->at += size;
    in->left -= size;
    return size;
}

static inline uint64_t take_number(input *in, size_t width) {
    const uint8_t *bytes;
    uint64_t number = 0;
    width = take_bytes(in, width, &bytes);
    store_bytes((uint8_t *)&number, bytes, width);
    return number;
}

/* An allocation of just this size, so that the sanitizer sees a read past its end. */
static inline uint8_t *exact_copy(const uint8_t *bytes, size_t size) {
    uint8_t *copy = or_die(malloc(size));
    store_bytes(copy, bytes, size);
    return copy;
}

/* Leaves out the id, which differs from run to run. */
static inline uint32_t digest_message(uint32_t digest, const message *m) {
    digest = crc32c(digest, &m->head.expiration_ms, sizeof m->head - sizeof m->head.id);
    return crc32c(digest, m->bytes, message_size(&m->head));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
