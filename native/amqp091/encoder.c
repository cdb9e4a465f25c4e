#include "encoder.h"

#include "frames.h"
#include "scanner.h"

typedef struct {
    uint16_t channel;
    uint32_t frame_max;
} framing;

static inline uint8_t *frame_prefix(uint8_t *at, uint8_t type, uint16_t channel, size_t size) {
    *at = type;
    return store32(store16(at + 1, channel), (uint32_t)size);
}

/* Room for a frame's payload, with the frame around it already written. */
static inline uint8_t *claim_frame(output *out, uint8_t type, uint16_t channel, size_t size) {
    uint8_t *payload = frame_prefix(output_claim(out, size + FRAME_OVERHEAD), type, channel, size);
    payload[size] = FRAME_END;
    return payload;
}

static void header_and_body(output *out, framing to, message *m) {
    uint8_t *at = claim_frame(out, FRAME_HEADER, to.channel, CONTENT_PREFIX_SIZE + (size_t)m->head.properties_size);
    at = store64(store32(at, CLASS_BASIC << 16), m->head.body_size);
    store_bytes(at, message_properties(m), m->head.properties_size);
    for (size_t sent = 0, size; sent < m->head.body_size; sent += size) {
        size = least(m->head.body_size - sent, to.frame_max - FRAME_OVERHEAD);
        if (size < SPLICE_MIN) {
            memcpy(claim_frame(out, FRAME_BODY, to.channel, size), message_body(m) + sent, size);
        } else {
            frame_prefix(output_claim(out, FRAME_PREFIX_SIZE), FRAME_BODY, to.channel, size);
            output_add(out, message_body(m) + sent, size, m);
            *output_claim(out, 1) = FRAME_END;
        }
    }
}

static int64_t obstacle(batch *entries, uint32_t frame_max, bool as_they_are) {
    bool are_presentable = true;
    for (uint64_t i = entries->count; i--;) {
        const message *m = batch_slot(entries, i)->message;
        if (!m) return SEND_NOT_IN_MEMORY;
        are_presentable &= !(m->head.flags & MESSAGE_BLIND_KEYS) &&
                           m->head.properties_size + CONTENT_PREFIX_SIZE + FRAME_OVERHEAD <= frame_max;
    }
    return are_presentable || as_they_are ? 0 : SEND_NOT_PRESENTABLE;
}

int64_t amqp091_deliver(client *c, uint16_t channel, const char *consumer_tag, uint8_t consumer_tag_size,
                        uint64_t first_tag, batch *entries, bool as_they_are) {
    framing to = {channel, amqp091_frame_max(c->scanner)};
    batch_squeeze(entries);
    int64_t refusal = obstacle(entries, to.frame_max, as_they_are), redelivered = 0;
    if (refusal) return refusal;
    output *out = client_output(c);
    for (uint64_t i = 0; i < entries->count; i++) {
        const entry *e = batch_slot(entries, i);
        message *m = e->message;
        uint8_t *at = claim_frame(out, FRAME_METHOD, to.channel, 14u + consumer_tag_size + m->head.route_size);
        at = store32(at, BASIC_DELIVER);
        *at++ = consumer_tag_size;
        at = store64(store_bytes(at, consumer_tag, consumer_tag_size), first_tag + i);
        redelivered += *at++ = e->flags & ENTRY_REDELIVERED;
        store_bytes(at, m->bytes, m->head.route_size);
        header_and_body(out, to, m);
        message_release(m);
    }
    batch_forget(entries, entries->count);
    return redelivered;
}

int64_t amqp091_send_content(client *c, uint16_t channel, const char *before, size_t before_size,
                             const char *after, size_t after_size, batch *entries) {
    const entry *e = batch_at(entries, 0);
    if (!e || !e->message) return SEND_NOT_IN_MEMORY;
    framing to = {channel, amqp091_frame_max(c->scanner)};
    output *out = client_output(c);
    message *m = e->message;
    uint8_t *at = claim_frame(out, FRAME_METHOD, to.channel, before_size + m->head.route_size + after_size);
    store_bytes(store_bytes(store_bytes(at, before, before_size), m->bytes, m->head.route_size), after, after_size);
    header_and_body(out, to, m);
    batch_drop(entries, 1);
    return 0;
}
