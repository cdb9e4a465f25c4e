#include "ring.h"

bool ring_attach(ring *r, void *memory, size_t size, bool writes) {
    if (size <= sizeof(ring_memory) || (uintptr_t)memory % _Alignof(ring_memory)) return false;
    *r = (ring){.memory = memory, .writes = writes, .capacity = size - sizeof(ring_memory)};
    ring_look(r);
    return true;
}

uint64_t ring_look(ring *r) {
    uint64_t limit = r->writes ? atomic_load(&r->memory->tail) + r->capacity : atomic_load(&r->memory->head);
    return r->available = least(limit - r->position, r->capacity);
}

static _Atomic uint32_t *sleep_flag(ring *r, bool of_writer) {
    return of_writer ? &r->memory->writer_sleeps : &r->memory->reader_sleeps;
}

bool ring_publish(ring *r) {
    if (r->published == r->position) return false;
    r->published = r->position;
    atomic_store(r->writes ? &r->memory->head : &r->memory->tail, r->position);
    _Atomic uint32_t *other = sleep_flag(r, !r->writes);
    return atomic_load(other) && atomic_exchange(other, 0);
}

void ring_sleep(ring *r) { atomic_store(sleep_flag(r, r->writes), 1); }

void ring_wake(ring *r) {
    _Atomic uint32_t *own = sleep_flag(r, r->writes);
    if (atomic_load_explicit(own, memory_order_relaxed)) atomic_store_explicit(own, 0, memory_order_relaxed);
}
