#include "pageable.h"

#include <sys/mman.h>

bool pageable_move_to_file(void *memory, size_t size, int fd) {
    return mmap(memory, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED;
}
