/* The memory of huge messages: a mapping for each, of a memory file if one is to be had.
 * To map in or give back 128 MiB takes tens of milliseconds, so that is done in steps, one in a turn.
 * Each holder of a file has its own open file description, with a shared lock on it. So the kernel can tell
 * who is the last, whoever has died, and that one frees the file's pages. */
#pragma once
#include "bytes.h"

typedef struct {
    uint8_t *at; /* NULL on failure. */
    int file;    /* -1 for none. */
} mapping;

mapping mapping_new(size_t size);
/* A descriptor to send to one other process, and then to close. -1 on failure. */
int mapping_lend(int file);
/* Takes over `file`. The first `private_size` bytes can be written, which no other process sees. */
mapping mapping_borrow(int file, size_t size, size_t private_size);
void mapping_release(mapping held, size_t size);

bool mappings_have_steps(void);
void mappings_step(void);
