#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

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

static int sync_data(int fd) { return fdatasync(fd) == 0 ? 0 : -errno; }

const disk_calls *disk_system_calls(void) {
    static const disk_calls calls = {read_all, write_all, sync_data};
    return &calls;
}
