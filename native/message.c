#include "message.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUGE_SIZE (4 << 20)
#define FILES_MAX 128 /* And an eighth of the limit on open files. More huge messages are copied like any other. */

/* What stands before a huge message in its mapping. */
typedef struct {
    _Alignas(message) int file;
} huge_prefix;

size_t message_huge_size = HUGE_SIZE;
static uint64_t live_bytes, next_id, open_files;

uint64_t message_memory(void) { return live_bytes; }

static void start_ids_at_random(void) {
    if (getrandom(&next_id, sizeof next_id, 0) != sizeof next_id) abort();
}

__attribute__((constructor)) static void keep_ids_apart(void) {
    start_ids_at_random();
    pthread_atfork(NULL, NULL, start_ids_at_random);
}

uint64_t message_fresh_id(void) { return next_id++; }

static bool is_in_range(const message_head *head) {
    return head->body_size <= MESSAGE_BODY_MAX && head->properties_size <= MESSAGE_PROPERTIES_MAX &&
           head->route_size <= 512;
}

static bool is_huge(const message_head *head) { return message_size(head) >= message_huge_size; }
static size_t mapped_size(const message_head *head) { return sizeof(huge_prefix) + sizeof(message) + message_size(head); }

static bool may_keep_file(void) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && open_files < least(FILES_MAX, limit.rlim_cur / 8);
}

static message *behind_prefix(huge_prefix *prefix, int file) {
    prefix->file = file;
    open_files += file >= 0;
    return (message *)(prefix + 1);
}

static message *allocate_huge(size_t size) {
    int file = may_keep_file() ? memfd_create("message", MFD_CLOEXEC | MFD_ALLOW_SEALING) : -1;
    if (file >= 0) {
        bool is_sized = !ftruncate(file, (off_t)size) && !fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK);
        void *memory = is_sized ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
        if (memory != MAP_FAILED) return behind_prefix(memory, file);
        close(file);
    }
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : behind_prefix(memory, -1);
}

static message *begin(message *m, const message_head *head) {
    if (!m) return NULL;
    m->references = 1;
    m->head = *head;
    live_bytes += sizeof *m + message_size(head);
    return m;
}

message *message_new(const message_head *head) {
    if (!is_in_range(head)) return NULL;
    return begin(is_huge(head) ? allocate_huge(mapped_size(head)) : malloc(sizeof(message) + message_size(head)), head);
}

/* A file that is too short, or could be made so, would end this process with SIGBUS. */
static bool always_holds(int file, size_t size) {
    struct stat status;
    int seals = fcntl(file, F_GET_SEALS);
    return seals > 0 && seals & F_SEAL_SHRINK && !fstat(file, &status) && (size_t)status.st_size >= size;
}

/* The memory alarm counts only pages that are mapped in. Were they writable, mapping them in would copy them. */
static huge_prefix *map_whole(int file, size_t size) {
    void *memory = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    if (memory == MAP_FAILED) return NULL;
    if (!mprotect(memory, sizeof(huge_prefix) + sizeof(message), PROT_READ | PROT_WRITE)) return memory;
    munmap(memory, size);
    return NULL;
}

message *message_map(const message_head *head, int file) {
    bool is_sound = is_in_range(head) && is_huge(head) && always_holds(file, mapped_size(head));
    huge_prefix *prefix = is_sound ? map_whole(file, mapped_size(head)) : NULL;
    if (!prefix || !may_keep_file()) {
        close(file);
        file = -1;
    }
    return prefix ? begin(behind_prefix(prefix, file), head) : NULL;
}

int message_file(const message *m) { return is_huge(&m->head) ? ((const huge_prefix *)m - 1)->file : -1; }

static void free_huge(message *m) {
    int file = message_file(m);
    munmap((huge_prefix *)m - 1, mapped_size(&m->head));
    if (file < 0) return;
    close(file);
    open_files--;
}

void message_free(message *m) {
    live_bytes -= sizeof *m + message_size(&m->head);
    if (is_huge(&m->head)) free_huge(m);
    else free(m);
}

void message_tune_allocator(void) {
#ifdef __GLIBC__
    /* By default each large body is mapped and unmapped, and pays a page fault for every 4 KiB. */
    mallopt(M_MMAP_THRESHOLD, HUGE_SIZE);
    mallopt(M_TRIM_THRESHOLD, 24 << 20);
#endif
}

void message_trim_allocator(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
