/* Bytes in shared memory that one process writes and many read, each in its own time.
 *     | end | data ... |
 * `end` counts bytes and only grows. The writer copies and then stores it; a reader loads it and then copies.
 * The writer does not see the readers: it must learn elsewhere which bytes it may write over. */
#pragma once
#include "bytes.h"

/* python: begin */
enum { BROADCAST_HEAD_SIZE = 64 };

/* `memory` starts as zeros, and has `capacity` bytes behind its head. No call moves more than that. */
void broadcast_write(void *memory, size_t capacity, const char *bytes, size_t size);
uint64_t broadcast_end(void *memory);
void broadcast_read(void *memory, size_t capacity, uint64_t position, char *bytes, size_t size);
/* python: end */
