/* The three calls through which the store's C code reaches a disk. A simulation supplies its own.
 * Each returns -errno on failure. */
#pragma once
#include "bytes.h"

/* python: begin */
typedef struct {
    int64_t (*read)(int fd, void *into, size_t size, uint64_t offset); /* Short only at the file's end. */
    int (*write)(int fd, const void *data, size_t size, uint64_t offset); /* All of it, or an error. */
    int (*sync)(int fd);
    bool skips_unreadable; /* See disk_read. */
} disk_calls;

const disk_calls *disk_system_calls(void);
/* Writes on `fd` bypass the page cache from now on, if its file system can do that. */
void disk_prefer_direct(int fd);
/* Gives the file blocks up to `size`, and may overwrite what it holds. Returns an errno. */
int disk_allocate(int fd, uint64_t size);
/* Whether the errno may be that of a bad sector, which no retry will mend. */
bool disk_is_media_error(int error);
/* python: end */

/* Every read goes through this. With `skips_unreadable` a bad block reads as zeros, so that checksums
 * then cost just the records in it. */
int64_t disk_read(const disk_calls *disk, int fd, void *into, size_t size, uint64_t offset);
