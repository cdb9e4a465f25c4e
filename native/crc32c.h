/* CRC32C (Castagnoli), with the CPU's instruction where there is one. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* python: begin */
/* Start with crc = 0. Pass the result back in to continue over more bytes. */
uint32_t crc32c(uint32_t crc, const void *data, size_t size);
/* python: end */
