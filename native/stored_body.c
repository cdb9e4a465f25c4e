#include "stored_body.h"

#include "crc32c.h"

#define WINDOW_BITS 15
#define CACHE_SIZE (2u << 20)

typedef struct {
    uint64_t id, file, offset; /* Files are numbered from 1, so 0 marks a free slot. */
    uint32_t size, crc;
    message *cached;           /* Borrowed from `cache`. */
} window_slot;

struct body_window {
    batch cache;
    window_slot slots[1u << WINDOW_BITS];
};

/* A worker's ids are consecutive, so its recent messages never collide with each other. */
static window_slot *slot_for(body_window *w, uint64_t id) { return &w->slots[id & ((1u << WINDOW_BITS) - 1)]; }

static void trim_cache(body_window *w, uint64_t size) {
    while (w->cache.size > size) {
        message *oldest = batch_slot(&w->cache, 0)->message;
        window_slot *slot = slot_for(w, oldest->head.id);
        if (slot->cached == oldest) slot->cached = NULL;
        batch_drop(&w->cache, 1);
    }
}

body_window *body_window_new(void) { return or_die(calloc(1, sizeof(body_window))); }

void body_window_free(body_window *w) {
    batch_free(&w->cache);
    free(w);
}

void body_window_forget(body_window *w, uint64_t file) {
    for (size_t i = 0; i < 1u << WINDOW_BITS; i++)
        if (w->slots[i].file == file) w->slots[i] = (window_slot){0};
}

void body_window_drop_cache(body_window *w) { trim_cache(w, 0); }

static bool is_large(const entry *e, uint64_t size_min) {
    return !(e->flags & ENTRY_IS_REFERENCE) && e->size - ENTRY_OVERHEAD - e->message->head.route_size >= size_min;
}

bool bodies_any(batch *b, uint64_t size_min) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++)
        if (is_large(batch_slot(b, i), size_min)) return true;
    return false;
}

static void write_body(body_window *w, appender *a, uint64_t file, const entry *e) {
    message *m = e->message;
    window_slot *slot = slot_for(w, m->head.id);
    *slot = (window_slot){.id = m->head.id, .file = file, .offset = a->size, .size = e->size};
    slot->crc = appender_add_parts(a, STORED_BODY, &m->head, sizeof m->head, m->bytes, message_size(&m->head));
    if (e->size > CACHE_SIZE) return;
    trim_cache(w, CACHE_SIZE - e->size);
    slot->cached = message_share(m);
    batch_push(&w->cache, e);
}

uint64_t bodies_store(body_window *w, appender *a, uint64_t file, uint64_t file_size, uint64_t size_min,
                      batch *to, batch *from, uint64_t position) {
    for (batch_squeeze(from); position < from->count; position++) {
        entry e = *batch_slot(from, position);
        if (is_large(&e, size_min)) {
            const message_head *head = &e.message->head;
            const window_slot *slot = slot_for(w, head->id);
            if (!slot->file || slot->id != head->id || slot->size != e.size) {
                if (!a || (a->size >= file_size && a->size > FILE_HEAD_SIZE)) break;
                write_body(w, a, file, &e);
            }
            entry_refer(&e, &(body_reference){*head, slot->file, slot->offset, slot->crc, 0});
        } else {
            message_share(e.message);
        }
        batch_push(to, &e);
    }
    return position;
}

/* Sets *loaded to NULL if the record is damaged. */
static int load_body(body_window *w, const disk_calls *disk, int fd, const body_reference *reference,
                     message **loaded) {
    const window_slot *slot = slot_for(w, reference->head.id);
    bool is_cached = slot->file == reference->file && slot->offset == reference->offset;
    *loaded = is_cached ? message_share(slot->cached) : NULL;
    if (*loaded || fd < 0) return 0;
    message *m = or_die(message_new(&reference->head));
    size_t size = message_size(&m->head);
    /* The reference has its own copy of the head and the CRC, so only the bytes are needed. */
    int64_t got = disk_read(disk, fd, m->bytes, size, reference->offset + STORED_HEAD_SIZE + sizeof m->head);
    if (got == (int64_t)size && crc32c(0, &m->head, sizeof m->head + size) == reference->crc) *loaded = m;
    else message_release(m);
    return got < 0 ? (int)-got : 0;
}

int bodies_load(body_window *w, const disk_calls *disk, int fd, uint64_t file, batch *b, batch *lost) {
    int error = 0;
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        entry *e = batch_slot(b, i);
        const body_reference *reference = entry_reference(e);
        if (!reference || reference->file != file) continue;
        message *loaded;
        if ((error = load_body(w, disk, fd, reference, &loaded))) break;
        if (loaded) {
            message_release(e->message);
            e->message = loaded;
            e->flags = ENTRY_HELD;
        } else {
            batch_copy(lost, b, i, 1);
        }
    }
    for (uint64_t i = 0; i < lost->count; i++)
        batch_take_indexes(NULL, b, batch_slot(lost, i)->index, batch_slot(lost, i)->index + 1);
    return error;
}

static uint64_t record_size(const body_reference *reference) {
    return STORED_HEAD_SIZE + sizeof reference->head + message_size(&reference->head);
}

static int by_key(const void *a, const void *b) {
    uint64_t left = ((const body_use *)a)->key, right = ((const body_use *)b)->key;
    return (left > right) - (left < right);
}

static void add_use(body_use *uses, uint64_t *count, body_use use) {
    if (*count && uses[*count - 1].key == use.key) uses[*count - 1].bytes += use.bytes;
    else uses[(*count)++] = use;
}

uint64_t bodies_by_file(batch *b, body_use *uses) {
    uint64_t runs = 0, count = 0;
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        const body_reference *reference = entry_reference(batch_slot(b, i));
        if (reference) add_use(uses, &runs, (body_use){reference->file, record_size(reference)});
    }
    if (runs) qsort(uses, runs, sizeof *uses, by_key);
    for (uint64_t i = 0; i < runs; i++) add_use(uses, &count, uses[i]);
    return count;
}

uint64_t bodies_by_offset(batch *b, uint64_t file, body_use *uses) {
    uint64_t count = 0;
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        const body_reference *reference = entry_reference(batch_slot(b, i));
        if (reference && reference->file == file) uses[count++] = (body_use){reference->offset, record_size(reference)};
    }
    if (count) qsort(uses, count, sizeof *uses, by_key);
    return count;
}

void bodies_select(batch *to, batch *from, uint64_t file, uint64_t size) {
    batch_squeeze(from);
    for (uint64_t i = 0; i < from->count && to->size < size; i++) {
        const body_reference *reference = entry_reference(batch_slot(from, i));
        if (reference && reference->file == file) batch_copy(to, from, i, 1);
    }
}

void bodies_select_beyond(batch *to, batch *from, uint64_t file, uint64_t size) {
    batch_squeeze(from);
    for (uint64_t i = 0; i < from->count; i++) {
        const body_reference *reference = entry_reference(batch_slot(from, i));
        if (reference && reference->file == file && reference->offset + record_size(reference) > size)
            batch_copy(to, from, i, 1);
    }
}
