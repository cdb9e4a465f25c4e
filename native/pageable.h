/* Puts a file behind memory that is in use, so that the kernel may drop it and no pointer changes. */
#pragma once
#include "bytes.h"

/* python: begin */
/* The file holds a copy of the memory, which is a mapping of its own. False with errno on failure. */
bool pageable_move_to_file(void *memory, size_t size, int fd);
/* python: end */
