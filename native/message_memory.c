#include "message_memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILES_MAX 128 /* And an eighth of the limit on open files. */
#define STEP_SIZE (4u << 20)
#define JOBS_MAX 8 /* Past it the oldest is finished at once, so that memory cannot pile up. */
#define PAGE_SIZE_MIN 4096

typedef struct {
    enum { MAP_IN, UNMAP, UNMAP_AND_FREE } kind;
    mapping held;
    size_t size, done;
} job;

static job jobs[JOBS_MAX];
static size_t job_count, open_files;

static void close_file(int file) {
    if (file < 0) return;
    close(file);
    open_files--;
}

/* True once it is finished. */
static bool step(job *j) {
    size_t size = least(STEP_SIZE, j->size - j->done);
    uint8_t *at = j->held.at + j->done;
    if (j->kind == MAP_IN) {
        for (size_t i = 0; i < size; i += PAGE_SIZE_MIN) (void)((volatile uint8_t *)at)[i];
    } else {
        munmap(at, size);
        if (j->kind == UNMAP_AND_FREE)
            fallocate(j->held.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)j->done, (off_t)size);
    }
    if ((j->done += size) < j->size) return false;
    if (j->kind != MAP_IN) close_file(j->held.file);
    return true;
}

static void remove_job(size_t number) {
    job_count--;
    memmove(&jobs[number], &jobs[number + 1], (job_count - number) * sizeof(job));
}

bool mappings_have_steps(void) { return job_count; }

void mappings_step(void) {
    if (job_count && step(&jobs[0])) remove_job(0);
}

static void begin(job j) {
    if (j.size <= 2 * STEP_SIZE) {
        while (!step(&j)) {}
        return;
    }
    while (job_count == JOBS_MAX) mappings_step();
    jobs[job_count++] = j;
}

static bool may_keep_file(void) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && open_files < least(FILES_MAX, limit.rlim_cur / 8);
}

static uint8_t *map(size_t size, int protection, int flags, int file) {
    void *at = mmap(NULL, size, protection, flags, file, 0);
    return at == MAP_FAILED ? NULL : at;
}

mapping mapping_new(size_t size) {
    int file = may_keep_file() ? memfd_create("message", MFD_CLOEXEC | MFD_ALLOW_SEALING) : -1;
    if (file >= 0) {
        open_files++;
        bool is_ready = !ftruncate(file, (off_t)size) && !fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) &&
                        !flock(file, LOCK_SH | LOCK_NB);
        uint8_t *at = is_ready ? map(size, PROT_READ | PROT_WRITE, MAP_SHARED, file) : NULL;
        if (at) return (mapping){at, file};
        close_file(file);
    }
    return (mapping){map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1), -1};
}

int mapping_lend(int file) {
    if (file < 0) return -1;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int lent = open(path, O_RDWR | O_CLOEXEC);
    if (lent < 0) return -1;
    /* The first must fail. Where the two locks did not see each other, either holder would think itself the last. */
    if (flock(lent, LOCK_EX | LOCK_NB) && !flock(lent, LOCK_SH | LOCK_NB)) return lent;
    close(lent);
    return -1;
}

/* A file that is too short, or could be made so, would end this process with SIGBUS. */
static bool always_holds(int file, size_t size) {
    struct stat status;
    int seals = fcntl(file, F_GET_SEALS);
    return seals > 0 && seals & F_SEAL_SHRINK && !fstat(file, &status) && (size_t)status.st_size >= size;
}

mapping mapping_borrow(int file, size_t size, size_t private_size) {
    mapping held = {always_holds(file, size) ? map(size, PROT_READ, MAP_PRIVATE, file) : NULL, -1};
    if (held.at && mprotect(held.at, private_size, PROT_READ | PROT_WRITE)) {
        munmap(held.at, size);
        held.at = NULL;
    }
    if (held.at && may_keep_file()) {
        held.file = file;
        open_files++;
    } else {
        close(file); /* A mapping keeps the lock. */
    }
    if (held.at) begin((job){MAP_IN, held, size, 0}); /* The memory alarm counts only what is mapped in. */
    return held;
}

void mapping_release(mapping held, size_t size) {
    for (size_t i = job_count; i--;)
        if (jobs[i].kind == MAP_IN && jobs[i].held.at == held.at) remove_job(i);
    bool is_last = held.file >= 0 && !flock(held.file, LOCK_EX | LOCK_NB);
    if (held.file >= 0 && !is_last) flock(held.file, LOCK_UN);
    begin((job){is_last ? UNMAP_AND_FREE : UNMAP, held, size, 0});
}
