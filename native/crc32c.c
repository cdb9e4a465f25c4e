#include "crc32c.h"

#include <string.h>

#define POLYNOMIAL 0x82f63b78u

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#define STEP_WORD(crc, word) ((uint32_t)_mm_crc32_u64(crc, word))
#define STEP_BYTE _mm_crc32_u8
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP_WORD __crc32cd
#define STEP_BYTE __crc32cb
#endif

static uint32_t byte_table[256];

static uint32_t by_table(uint32_t crc, const uint8_t *at, size_t size) {
    while (size--) crc = byte_table[(crc ^ *at++) & 0xff] ^ (crc >> 8);
    return crc;
}

static uint32_t (*advance)(uint32_t, const uint8_t *, size_t) = by_table;

#ifdef WITH_INSTRUCTION
WITH_INSTRUCTION static uint32_t by_instruction(uint32_t crc, const uint8_t *at, size_t size) {
    for (uint64_t word; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        crc = STEP_WORD(crc, word);
    }
    while (size--) crc = STEP_BYTE(crc, *at++);
    return crc;
}
#endif

__attribute__((constructor)) static void choose_method(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
        byte_table[byte] = crc;
    }
#ifdef __x86_64__
    __builtin_cpu_init();
#endif
#ifdef WITH_INSTRUCTION
    if (HAS_INSTRUCTION) advance = by_instruction;
#endif
}

uint32_t crc32c(uint32_t crc, const void *data, size_t size) { return ~advance(~crc, data, size); }
