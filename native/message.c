#include "message.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/random.h>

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

message *message_new(const message_head *head) {
    if (head->body_size > MESSAGE_BODY_MAX || head->properties_size > MESSAGE_PROPERTIES_MAX ||
        head->route_size > 512)
        return NULL;
    message *m = malloc(sizeof *m + message_size(head));
    if (!m) return NULL;
    m->references = 1;
    m->head = *head;
    live_bytes += sizeof *m + message_size(head);
    return m;
}

void message_free(message *m) {
    live_bytes -= sizeof *m + message_size(&m->head);
    free(m);
}

void message_tune_allocator(void) {
#ifdef __GLIBC__
    /* By default each large body is mapped and unmapped, and pays a page fault for every 4 KiB. */
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 24 << 20);
#endif
}

void message_trim_allocator(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
