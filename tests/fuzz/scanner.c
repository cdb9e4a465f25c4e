/* The frame scanner must find the same in a client's bytes however they are cut up. */
#include "amqp091/scanner.h"

#include "input.h"

/* Events that the scanner may join are digested one message, or one tag, at a time. */
static uint32_t digest_events(uint32_t digest, scanner *s, events *found, uint64_t body_max, uint64_t *handshake_left) {
    for (uint64_t i = 0; i < found->count; i++) {
        const event *e = &found->items[i];
        if (e->kind == EVENT_PUBLISH) {
            REQUIRE(e->count && e->count <= s->published->count);
            for (uint64_t n = 0; n < e->count; n++) {
                const message *m = batch_at(s->published, n)->message;
                REQUIRE(m->head.body_size <= body_max);
                digest = digest_message(crc32c(digest, &e->a, sizeof e->a), m);
            }
            REQUIRE(batch_drop(s->published, e->count) == e->b);
        } else if (e->kind == EVENT_SETTLE) {
            REQUIRE(e->b <= e->c);
            for (uint64_t n = 0; n <= e->c - e->b; n++)
                digest = crc32c(digest, (uint64_t[]){e->a, e->b + n, e->d}, 3 * sizeof(uint64_t));
        } else if (e->kind != EVENT_PROTOCOL_HEADER) { /* A wrong header is reported as far as it has come. */
            REQUIRE(e->payload_at + e->payload_size <= found->payloads_size);
            digest = crc32c(digest, (uint64_t[]){e->kind, e->a, e->b, e->c, e->d}, 5 * sizeof(uint64_t));
            if (e->payload_size) digest = crc32c(digest, found->payloads + e->payload_at, e->payload_size);
            if (e->kind == EVENT_METHOD && s->mode == SCAN_HANDSHAKE && !(*handshake_left)--) s->mode = SCAN_OPEN;
        } else if (e->payload_size < 8 || memcmp(found->payloads + e->payload_at, "AMQP", 4)) {
            s->mode = SCAN_DEAF;
        }
    }
    REQUIRE(!s->published->count);
    events_clear(found);
    return digest;
}

static uint32_t scan(uint64_t options, input in, size_t piece_size) {
    static const scan_mode modes[] = {SCAN_OPEN, SCAN_OPEN, SCAN_PROTOCOL_HEADER, SCAN_CLOSING};
    batch published = {0};
    events found = {0};
    scanner *s = amqp091_scanner_new();
    uint64_t body_max = options & 8 ? 16 : 200000;
    amqp091_set_limits(s, options & 4 ? 64 : 131072, body_max);
    s->mode = modes[options & 3], s->hold_large = options & 16, s->published = &published;
    uint64_t handshake_left = 1;
    uint32_t digest = 0;
    for (size_t offered = 0; offered < in.left || ((s->stopped || s->had_its_share) && offered);) {
        uint8_t *window;
        const uint8_t *bytes;
        bool last_of_body;
        size_t room = options & 32 && !offered ? s->functions->window(s, &window, &last_of_body) : 0;
        if (room) {
            size_t size = take_bytes(&in, least(room, piece_size), &bytes);
            memcpy(window, bytes, size);
            s->functions->advance(s, size);
            continue;
        }
        offered = least(offered + piece_size, in.left);
        uint8_t *piece = exact_copy(in.at, offered);
        size_t used = s->functions->feed(s, &found, piece, offered);
        free(piece);
        REQUIRE(used <= offered);
        offered -= take_bytes(&in, used, &bytes);
        digest = digest_events(digest, s, &found, body_max, &handshake_left);
    }
    s->functions->destroy(s);
    events_free(&found);
    batch_free(&published);
    REQUIRE(message_memory() == 0);
    return digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    uint64_t options = take_number(&in, 1), piece_size = 1 + take_number(&in, 1);
    REQUIRE(scan(options, in, size) == scan(options, in, piece_size));
    return 0;
}
