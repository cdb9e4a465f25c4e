#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define PAGE 4096u /* The page cache reads no less. */
#define ZEROS_SIZE (512u << 10)

void disk_prefer_direct(int fd) { (void)fcntl(fd, F_SETFL, O_DIRECT); }

/* Some file systems accept O_DIRECT and then refuse our alignment. */
static bool stop_direct(int fd) {
    int flags = fcntl(fd, F_GETFL);
    return flags >= 0 && flags & O_DIRECT && fcntl(fd, F_SETFL, flags & ~O_DIRECT) == 0;
}

static int64_t read_all(int fd, void *into, size_t size, uint64_t offset) {
    size_t done = 0;
    while (done < size) {
        ssize_t got = pread(fd, (char *)into + done, size - done, (off_t)(offset + done));
        if (got > 0) done += (size_t)got;
        else if (got == 0) break;
        else if (errno != EINTR) return -errno;
    }
    return (int64_t)done;
}

static int write_all(int fd, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));
        int error = put < 0 ? errno : EIO;
        if (put > 0) done += (size_t)put;
        else if (error != EINTR && !(error == EINVAL && stop_direct(fd))) return -error;
    }
    return 0;
}

/* Not posix_fallocate: in place of fallocate(2) glibc writes single bytes, which O_DIRECT refuses,
 * and musl does nothing. */
int disk_allocate(int fd, uint64_t size) {
    int error;
    do error = fallocate(fd, 0, 0, (off_t)size) ? errno : 0;
    while (error == EINTR);
    if (error != EOPNOTSUPP && error != ENOSYS && error != EINVAL) return error;
    void *zeros = memset(or_die(aligned_alloc(PAGE, ZEROS_SIZE)), 0, ZEROS_SIZE);
    error = 0;
    for (uint64_t done = 0, end = (size + PAGE - 1) / PAGE * PAGE; done < end && !error; done += ZEROS_SIZE)
        error = -write_all(fd, zeros, least(end - done, ZEROS_SIZE), done);
    free(zeros);
    return error;
}

static int sync_data(int fd) { return fdatasync(fd) == 0 ? 0 : -errno; }

bool disk_is_media_error(int error) {
    return error == EIO || error == EBADMSG || error == EUCLEAN || error == ENODATA;
}

int64_t disk_read(const disk_calls *disk, int fd, void *into, size_t size, uint64_t offset) {
    int64_t got = disk->read(fd, into, size, offset);
    if (got >= 0 || !disk->skips_unreadable) return got;
    size_t done = 0;
    for (size_t part; done < size; done += part) {
        part = least(size - done, PAGE - (offset + done) % PAGE);
        got = disk->read(fd, (char *)into + done, part, offset + done);
        if (got >= 0 && (size_t)got < part) return (int64_t)done + got;
        if (got < 0 && !disk_is_media_error((int)-got)) return got;
        if (got < 0) memset((char *)into + done, 0, part);
    }
    return (int64_t)done;
}

const disk_calls *disk_system_calls(void) {
    static const disk_calls calls = {read_all, write_all, sync_data, false};
    return &calls;
}
