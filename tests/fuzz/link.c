/* The link reader must survive anything in its ring, and get exactly what a sound writer sent. */
#include "link.h"

#include "composing.h"
#include "input.h"

typedef struct {
    record_link writer, reader;
    batch received, unused;
    events found;
    uint32_t digest;
    bool is_broken;
} pair;

static uint32_t digest_record(uint32_t digest, record_head head, const uint8_t *payload, batch *entries) {
    digest = crc32c(crc32c(digest, &head, sizeof head), payload, head.payload_size);
    for (uint64_t i = 0; i < head.count; i++) {
        const entry *e = batch_at(entries, i);
        uint64_t fields[] = {e->index, e->tag, e->enqueued_ms, e->epoch, e->returns, e->flags, e->size};
        digest = digest_message(crc32c(digest, fields, sizeof fields), e->message);
    }
    return digest;
}

static void receive(pair *p) {
    link_receive(&p->reader, &p->found);
    for (uint64_t i = 0; i < p->found.count; i++) {
        const event *e = &p->found.items[i];
        p->is_broken |= e->kind == EVENT_LINK_BROKEN;
        REQUIRE(e->kind == EVENT_LINK_BROKEN || e->kind >= EVENT_FIRST_RECORD);
        REQUIRE(e->count <= p->received.count);
        record_head head = {(uint32_t)e->kind, (uint32_t)e->payload_size, e->count, e->a, e->b, e->c, e->d};
        const uint8_t *payload = e->payload_size ? p->found.payloads + e->payload_at : NULL;
        p->digest = digest_record(p->digest, head, payload, &p->received);
        batch_drop(&p->received, e->count);
    }
    REQUIRE(!p->received.count);
    events_clear(&p->found);
}

/* Arbitrary bytes, and now and then an arbitrary counter. */
static void write_garbage(pair *p, input *in) {
    ring *out = &p->writer.out;
    while (in->left && !p->is_broken) {
        const uint8_t *bytes;
        size_t wanted = take_number(in, 1);
        if (wanted == 0) atomic_store(&out->memory->head, take_number(in, 8));
        if (wanted == 1) atomic_store(&out->memory->tail, take_number(in, 8));
        size_t size = take_bytes(in, least(wanted, ring_look(out)), &bytes);
        REQUIRE(ring_write(out, bytes, size) == size);
        ring_publish(out);
        receive(p);
    }
}

static void add_entry(batch *entries, batch *known, input *in) {
    static const char filler[3 * SPLICE_MIN] = "body";
    uint64_t choice = take_number(in, 1);
    if (choice % 2 && known->count) {
        batch_copy(entries, known, choice / 2 % known->count, 1);
    } else {
        REQUIRE(batch_add(entries, "\0\0", 2, "\0\0", 2, filler, take_number(in, 2) % sizeof filler, 0));
        /* Ids that are unique, and often share a slot. */
        batch_at(entries, entries->count - 1)->message->head.id = message_fresh_id() * LINK_SLOTS + choice / 32;
        if (choice & 2) batch_copy(known, entries, entries->count - 1, 1);
    }
    entry *e = batch_at(entries, entries->count - 1);
    e->index = e->tag = e->enqueued_ms = take_number(in, 1);
    e->flags = (uint8_t)(choice % ENTRY_HOLE);
}

static void write_records(pair *p, input *in) {
    batch entries = {0}, known = {0};
    uint32_t sent = 0;
    for (unsigned turns = 0; in->left && turns < 64; turns++) {
        uint64_t choice = take_number(in, 1);
        const uint8_t *payload;
        record_head head = {.operation = EVENT_FIRST_RECORD + (uint32_t)choice, .count = choice % 4, .a = choice};
        head.payload_size = (uint32_t)take_bytes(in, choice & 4 ? take_number(in, 1) : 0, &payload);
        while (entries.count < head.count) add_entry(&entries, &known, in);
        sent = digest_record(sent, head, payload, &entries);
        link_send(&p->writer, head, payload, &entries);
        bool sleeps = choice & 32 && ring_sleep(&p->reader.in);
        bool wakes = choice & 8 && link_flush(&p->writer);
        REQUIRE(!sleeps || wakes == (ring_look(&p->reader.in) > 0));
        ring_wake(&p->reader.in);
        if (choice & 16) receive(p);
    }
    do {
        link_flush(&p->writer);
        receive(p);
    } while (p->writer.backlog.size);
    REQUIRE(!p->is_broken && p->digest == sent);
    batch_free(&entries);
    batch_free(&known);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    uint64_t options = take_number(&in, 1);
    size_t memory_size = 2 * (sizeof(ring_memory) + 64 * (1 + options / 2));
    void *memory = memset(or_die(aligned_alloc(64, memory_size)), 0, memory_size);
    pair *p = or_die(calloc(1, sizeof *p));
    REQUIRE(link_attach(&p->writer, memory, memory_size, true, 1, &p->unused));
    REQUIRE(link_attach(&p->reader, memory, memory_size, false, 2, &p->received));
    if (options % 2) write_records(p, &in);
    else write_garbage(p, &in);
    link_detach(&p->writer);
    link_detach(&p->reader);
    batch_free(&p->received);
    events_free(&p->found);
    free(p);
    free(memory);
    REQUIRE(message_memory() == 0);
    return 0;
}
