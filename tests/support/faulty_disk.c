/* Preloaded into a node, this makes writes and syncs under one directory stall or fail.
 * A test switches a fault on by making a file of that name in the directory $FAULT_SWITCHES:
 * "stall", "ENOSPC" or "EIO". Each file holds the part of a path that the fault applies to. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int open_switch(const char *name, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULT_SWITCHES"), name);
    return open(path, flags, 0600);
}

static bool applies(const char *fault, int fd) {
    char wanted[PATH_MAX] = "", path[PATH_MAX] = "", link[64];
    int file = open_switch(fault, O_RDONLY);
    if (file < 0) return false;
    bool is_set = read(file, wanted, sizeof wanted - 1) > 0;
    close(file);
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return is_set && readlink(link, path, sizeof path - 1) > 0 && strstr(path, wanted);
}

/* Like a real full disk, it still lets a file's own blocks be overwritten. */
static int write_error(int fd, off64_t end) {
    struct stat status;
    if (applies("EIO", fd)) return EIO;
    return applies("ENOSPC", fd) && !fstat(fd, &status) && end > status.st_size ? ENOSPC : 0;
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    int error = write_error(fd, offset + (off64_t)size);
    return error ? (errno = error, -1) : REAL(pwrite64)(fd, data, size, offset);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) { return pwrite64(fd, data, size, offset); }

int fallocate64(int fd, int mode, off64_t offset, off64_t size) {
    int error = write_error(fd, offset + size);
    return error ? (errno = error, -1) : REAL(fallocate64)(fd, mode, offset, size);
}

int fallocate(int fd, int mode, off_t offset, off_t size) { return fallocate64(fd, mode, offset, size); }

static bool may_sync(int fd) {
    if (applies("stall", fd)) close(open_switch("stalled", O_WRONLY | O_CREAT));
    while (applies("stall", fd)) usleep(5000);
    if (!applies("EIO", fd)) return true;
    errno = EIO;
    return false;
}

int fdatasync(int fd) { return may_sync(fd) ? REAL(fdatasync)(fd) : -1; }
int fsync(int fd) { return may_sync(fd) ? REAL(fsync)(fd) : -1; }
