#include "message.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/random.h>
#include <unistd.h>

#include "message_memory.h"

#define HUGE_SIZE (4 << 20)

/* What stands before a huge message in its mapping. */
typedef struct {
    _Alignas(message) int file;
} huge_prefix;

size_t message_huge_size = HUGE_SIZE;
static uint64_t live_bytes, next_id;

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

static message *in_mapping(mapping held) {
    if (!held.at) return NULL;
    huge_prefix *prefix = (huge_prefix *)held.at;
    prefix->file = held.file;
    return (message *)(prefix + 1);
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
    if (is_huge(head)) return begin(in_mapping(mapping_new(mapped_size(head))), head);
    return begin(malloc(sizeof(message) + message_size(head)), head);
}

message *message_borrow(const message_head *head, int file) {
    if (is_in_range(head) && is_huge(head))
        return begin(in_mapping(mapping_borrow(file, mapped_size(head), sizeof(huge_prefix) + sizeof(message))), head);
    close(file);
    return NULL;
}

static mapping mapping_of(message *m) {
    huge_prefix *prefix = (huge_prefix *)m - 1;
    return (mapping){(uint8_t *)prefix, prefix->file};
}

int message_lend(message *m) { return is_huge(&m->head) ? mapping_lend(mapping_of(m).file) : -1; }

void message_free(message *m) {
    live_bytes -= sizeof *m + message_size(&m->head);
    if (is_huge(&m->head)) mapping_release(mapping_of(m), mapped_size(&m->head));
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
