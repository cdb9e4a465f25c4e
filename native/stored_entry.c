#include "stored_entry.h"

#include "index_set.h"

typedef struct {
    uint64_t log, index, enqueued_ms;
    uint32_t epoch;
    uint16_t returns, unused;
} entry_fields;

uint64_t stored_admit(batch *b) {
    uint64_t end = 0;
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        entry *e = batch_slot(b, i);
        if (!e->message || e->index < end || e->index == UINT64_MAX) return 0;
        e->flags = ENTRY_HELD;
        e->tag = 0;
        end = e->index + 1;
    }
    return end;
}

void stored_hand_out(batch *b, unsigned store_flag) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) batch_slot(b, i)->flags = (uint8_t)store_flag;
}

static size_t content_size(const entry *e) {
    return e->flags & ENTRY_IS_REFERENCE ? sizeof(body_reference) : sizeof(message_head) + e->size - ENTRY_OVERHEAD;
}

static uint64_t record_size(const entry *e) { return STORED_HEAD_SIZE + sizeof(entry_fields) + content_size(e); }

uint64_t stored_size(batch *b) {
    uint64_t size = 0;
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) size += record_size(batch_slot(b, i));
    return size;
}

uint64_t stored_count_within(batch *b, uint64_t end, uint64_t size) {
    uint64_t count = 0, sum = 0;
    for (uint64_t below = batch_count_below(b, end); count < below && sum < size; count++)
        sum += record_size(batch_slot(b, count));
    return count;
}

void stored_append(appender *a, uint64_t log, batch *b) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        const entry *e = batch_slot(b, i);
        entry_fields fields = {log, e->index, e->enqueued_ms, e->epoch, e->returns, 0};
        const void *reference = entry_reference(e);
        appender_add_parts(a, reference ? STORED_REFERENCE : STORED_ENTRY, &fields, sizeof fields,
                           reference ? reference : &e->message->head, content_size(e));
    }
}

void entry_refer(entry *e, const body_reference *reference) {
    e->message = or_die(message_new(&(message_head){.body_size = sizeof *reference}));
    memcpy(e->message->bytes, reference, sizeof *reference);
    e->size = (uint32_t)(ENTRY_OVERHEAD + message_size(&reference->head));
    e->body_size = reference->head.body_size;
    e->flags |= ENTRY_IS_REFERENCE;
}

static bool parse(const stored_record *found, entry_fields *fields, message_head *head) {
    if (found->kind != STORED_ENTRY && found->kind != STORED_REFERENCE) return false;
    if (found->size < sizeof *fields + sizeof *head) return false;
    memcpy(fields, found->payload, sizeof *fields);
    memcpy(head, found->payload + sizeof *fields, sizeof *head);
    size_t content = found->kind == STORED_ENTRY ? sizeof *head + message_size(head) : sizeof(body_reference);
    return found->size == sizeof *fields + content && fields->index != UINT64_MAX &&
           head->body_size <= MESSAGE_BODY_MAX && head->properties_size <= MESSAGE_PROPERTIES_MAX &&
           head->route_size <= 512;
}

static void push(batch *to, const stored_record *found, const entry_fields *fields, const message_head *head) {
    entry e = {.index = fields->index, .enqueued_ms = fields->enqueued_ms, .epoch = fields->epoch,
               .returns = fields->returns, .flags = ENTRY_HELD};
    const uint8_t *content = found->payload + sizeof *fields;
    if (found->kind == STORED_REFERENCE) {
        body_reference reference;
        memcpy(&reference, content, sizeof reference);
        entry_refer(&e, &reference);
    } else {
        entry_attach(&e, or_die(message_new(head)));
        store_bytes(e.message->bytes, content + sizeof *head, message_size(head));
    }
    batch_push(to, &e);
}

stored_kind stored_read_run(file_reader *r, stored_record *found, batch *to, uint64_t *log, uint64_t span,
                            uint64_t size) {
    entry_fields fields;
    message_head head;
    stored_kind kind = file_reader_next(r, found);
    if (kind != STORED_ENTRY && kind != STORED_REFERENCE) return kind;
    if (!parse(found, &fields, &head)) return found->kind = STORED_DAMAGE;
    *log = fields.log;
    for (stored_record next = *found;;) {
        push(to, &next, &fields, &head);
        uint64_t last = fields.index, end = r->position;
        found->size = end - found->offset;
        if (found->size >= size) break;
        file_reader_next(r, &next);
        if (parse(&next, &fields, &head) && fields.log == *log && fields.index > last &&
            fields.index / span == last / span)
            continue;
        r->position = end;
        break;
    }
    found->payload = NULL;
    return found->kind = STORED_ENTRY;
}

void stored_read_chunk(file_reader *r, chunk_query *query, batch *to) {
    uint64_t from = most(query->from, query->first);
    stored_record found;
    while (file_reader_next(r, &found) != STORED_END && !r->error) {
        entry_fields fields;
        message_head head;
        if (!parse(&found, &fields, &head) || fields.log != query->log) continue;
        if (fields.index < from || fields.index >= query->end) continue;
        if (fields.index >= query->until || to->count >= query->count || to->size >= query->size) {
            query->until = least(query->until, fields.index);
            r->position = found.offset;
            return;
        }
        from = fields.index + 1;
        uint64_t slot = fields.index - query->first;
        if (!mask_has(query->live, slot)) continue;
        if (query->returns && load16(query->returns + 2 * slot)) fields.returns = load16(query->returns + 2 * slot);
        push(to, &found, &fields, &head);
    }
}
