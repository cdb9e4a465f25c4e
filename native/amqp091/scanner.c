#include "scanner.h"

#include "frames.h"
#include "properties.h"

typedef struct {
    uint16_t channel, flags, route_size;
    uint8_t expected;   /* FRAME_HEADER or FRAME_BODY */
    uint64_t body_left;
    message *message;   /* NULL while a refused body is skipped. */
    uint8_t route[512];
} assembly;

typedef struct {
    scanner base;
    uint32_t frame_max;
    uint64_t body_max;
    assembly *unfinished; /* Publishes begun, one a channel. */
    uint32_t unfinished_capacity;
    uint64_t unfinished_size;
    assembly *in_body;    /* Set inside a body frame, whose payload is taken as it comes. */
    uint32_t frame_left;
} frame_scanner;

static void fault(frame_scanner *s, events *found, uint16_t channel, unsigned code, uint64_t c, uint64_t d) {
    event *e = events_add(found, EVENT_FAULT, s->base.source);
    e->a = channel, e->b = code, e->c = c, e->d = d;
    if (code < FAULT_UNEXPECTED_FRAME) s->base.mode = SCAN_DEAF;
    else if (code < FAULT_BODY_TOO_LARGE) s->base.mode = SCAN_CLOSING;
}

static assembly *find(frame_scanner *s, uint16_t channel) {
    for (uint32_t i = 0; i < s->base.unfinished_count; i++)
        if (s->unfinished[i].channel == channel) return &s->unfinished[i];
    return NULL;
}

static void finish(frame_scanner *s, events *found, assembly *a) {
    if (a->message) {
        entry whole = {0};
        entry_attach(&whole, a->message);
        batch_push(s->base.published, &whole);
        s->unfinished_size -= message_size(&a->message->head);
        event *run = events_last(found, EVENT_PUBLISH, s->base.source, a->channel);
        if (!run) run = events_add(found, EVENT_PUBLISH, s->base.source);
        run->a = a->channel;
        run->b += whole.size;
        run->c |= a->message->head.flags;
        run->d = most(run->d, whole.body_size);
        run->count++;
    }
    if (a != &s->unfinished[--s->base.unfinished_count]) *a = s->unfinished[s->base.unfinished_count];
}

static bool begin_publish(frame_scanner *s, events *found, uint16_t channel, const uint8_t *arguments, size_t size) {
    if (size < 5) return false; /* reserved short, two empty strings, bits */
    const uint8_t *route = arguments + 2;
    size_t route_size = size - 3, key_at = 1u + route[0];
    if (key_at >= route_size || key_at + 1 + route[key_at] != route_size) return false;
    if (s->base.unfinished_count == UNFINISHED_COUNT_MAX) {
        fault(s, found, channel, FAULT_TOO_MUCH_UNFINISHED, s->base.unfinished_count + 1, s->unfinished_size);
        return true;
    }
    if (s->base.unfinished_count == s->unfinished_capacity) {
        s->unfinished_capacity = (uint32_t)most(1, 2 * s->unfinished_capacity);
        s->unfinished = or_die(realloc(s->unfinished, s->unfinished_capacity * sizeof(assembly)));
    }
    assembly *a = &s->unfinished[s->base.unfinished_count++];
    uint8_t bits = route[route_size];
    a->channel = channel;
    a->flags = (uint16_t)((bits & 1 ? MESSAGE_MANDATORY : 0) | (bits & 2 ? MESSAGE_IMMEDIATE : 0));
    a->route_size = (uint16_t)route_size;
    a->expected = FRAME_HEADER;
    a->message = NULL;
    memcpy(a->route, route, route_size);
    return true;
}

static void settle(frame_scanner *s, events *found, uint16_t channel, uint32_t method, uint64_t tag, uint8_t bits) {
    bool multiple = method != BASIC_REJECT && bits & 1;
    bool requeue = bits & (method == BASIC_REJECT ? 1 : 2);
    uint64_t how = method == BASIC_ACK ? SETTLE_ACK : requeue ? SETTLE_REQUEUE : SETTLE_DISCARD;
    if (method == BASIC_REJECT) how |= SETTLE_BY_REJECT;
    event *run = multiple ? NULL : events_last(found, EVENT_SETTLE, s->base.source, channel);
    if (!run || run->d != how || !tag || run->c != tag - 1) {
        run = events_add(found, EVENT_SETTLE, s->base.source);
        run->a = channel, run->b = tag, run->d = how | (multiple ? SETTLE_MULTIPLE : 0);
    }
    run->c = tag;
}

static void on_method(frame_scanner *s, events *found, uint16_t channel, const uint8_t *payload, size_t size) {
    uint32_t method = size >= 4 ? load32(payload) : 0;
    bool well_formed = size >= 4, busy = s->base.mode == SCAN_OPEN && channel;
    if (method != BASIC_PUBLISH) s->base.is_bulky = false;
    if (busy && method == BASIC_PUBLISH) {
        well_formed = begin_publish(s, found, channel, payload + 4, size - 4);
    } else if (busy && (method == BASIC_ACK || method == BASIC_NACK || method == BASIC_REJECT)) {
        if ((well_formed = size == 13)) settle(s, found, channel, method, load64(payload + 4), payload[12]);
    } else if (well_formed) {
        events_add(found, EVENT_METHOD, s->base.source)->a = channel;
        events_attach(found, payload, size);
        s->base.stopped = s->base.mode == SCAN_HANDSHAKE;
    }
    if (!well_formed) fault(s, found, channel, FAULT_MALFORMED_METHOD, method, 0);
}

static void on_header(frame_scanner *s, events *found, assembly *a, const uint8_t *payload, size_t size) {
    message_head head = {.id = message_fresh_id(), .route_size = a->route_size, .flags = a->flags};
    const uint8_t *properties = payload + CONTENT_PREFIX_SIZE;
    if (size >= CONTENT_PREFIX_SIZE && load16(payload) != CLASS_BASIC) {
        fault(s, found, a->channel, FAULT_OTHER_CLASS, load16(payload), 0);
        return;
    }
    properties_verdict verdict = size < CONTENT_PREFIX_SIZE
                                     ? PROPERTIES_MALFORMED
                                     : properties_inspect(properties, size - CONTENT_PREFIX_SIZE, &head);
    if (verdict != PROPERTIES_OK) {
        fault(s, found, a->channel, verdict == PROPERTIES_TOO_DEEP ? FAULT_TABLE_TOO_DEEP : FAULT_MALFORMED_HEADER, 0, 0);
        return;
    }
    a->expected = FRAME_BODY;
    a->body_left = load64(payload + 4);
    if (a->body_left > least(s->body_max, MESSAGE_BODY_MAX)) {
        fault(s, found, a->channel, FAULT_BODY_TOO_LARGE, a->body_left, s->body_max);
        return;
    }
    head.body_size = (uint32_t)a->body_left;
    uint64_t unfinished_size = s->unfinished_size + message_size(&head);
    if (unfinished_size > UNFINISHED_SIZE_MAX || !(a->message = message_new(&head))) {
        fault(s, found, a->channel, FAULT_TOO_MUCH_UNFINISHED, s->base.unfinished_count, unfinished_size);
        return;
    }
    s->unfinished_size = unfinished_size;
    store_bytes(store_bytes(a->message->bytes, a->route, a->route_size), properties, head.properties_size);
    if (a->body_left < LARGE_BODY) s->base.is_bulky = false;
    if (!a->body_left) {
        finish(s, found, a);
    } else if (s->base.hold_large && unfinished_size > LARGE_BODY) {
        events_add(found, EVENT_LARGE_PUBLISH, s->base.source);
        s->base.stopped = true;
    }
}

static size_t body_window(const scanner *base, uint8_t **at, bool *last_of_body) {
    const frame_scanner *s = (const frame_scanner *)base;
    const assembly *a = s->in_body;
    if (!a || !a->message || s->base.mode == SCAN_DEAF) return 0;
    *at = message_body(a->message) + (a->message->head.body_size - a->body_left);
    *last_of_body = a->body_left == s->frame_left;
    return s->frame_left;
}

static void advance(scanner *base, size_t size) {
    frame_scanner *s = (frame_scanner *)base;
    s->frame_left -= (uint32_t)size;
    s->in_body->body_left -= size;
}

static size_t continue_body(frame_scanner *s, events *found, const uint8_t *data, size_t size) {
    assembly *a = s->in_body;
    size_t taken = least(size, s->frame_left);
    uint8_t *window;
    bool last_of_body;
    if (body_window(&s->base, &window, &last_of_body)) memcpy(window, data, taken);
    advance(&s->base, taken);
    if (taken == size) return taken;
    s->in_body = NULL;
    if (data[taken] != FRAME_END) fault(s, found, a->channel, FAULT_FRAME_END, FRAME_BODY, data[taken]);
    else if (!a->body_left) finish(s, found, a);
    return taken + 1;
}

/* Returns 0 if it needs more bytes. */
static size_t next_frame(frame_scanner *s, events *found, const uint8_t *data, size_t size) {
    if (size < FRAME_PREFIX_SIZE) return 0;
    uint8_t type = data[0];
    uint16_t channel = load16(data + 1);
    uint32_t payload_size = load32(data + 3);
    if (type != FRAME_METHOD && type != FRAME_HEADER && type != FRAME_BODY && type != FRAME_HEARTBEAT) {
        fault(s, found, channel, FAULT_FRAME_TYPE, type, 0);
        return size;
    }
    /* Some clients leave the frame's own eight bytes out of their sums, and RabbitMQ lets them. */
    if (payload_size > s->frame_max) {
        fault(s, found, channel, FAULT_FRAME_TOO_LARGE, payload_size, s->frame_max);
        return size;
    }
    assembly *a = s->base.mode == SCAN_OPEN ? find(s, channel) : NULL;
    uint8_t expected = a ? a->expected : FRAME_METHOD;
    if (type == FRAME_BODY && expected == FRAME_BODY) {
        if (payload_size > a->body_left) {
            fault(s, found, channel, FAULT_BODY_OVERRUN, payload_size, a->body_left);
            return next_frame(s, found, data, size);
        }
        if (a->message && a->body_left == a->message->head.body_size) s->base.is_bulky = payload_size >= LARGE_BODY;
        s->in_body = a;
        s->frame_left = payload_size;
        return FRAME_PREFIX_SIZE;
    }
    if (size - FRAME_PREFIX_SIZE <= payload_size) return 0;
    const uint8_t *payload = data + FRAME_PREFIX_SIZE;
    if (payload[payload_size] != FRAME_END) {
        fault(s, found, channel, FAULT_FRAME_END, type, payload[payload_size]);
    } else if (s->base.mode == SCAN_CLOSING) {
        if (type == FRAME_METHOD && !channel) on_method(s, found, channel, payload, payload_size);
    } else if (type == FRAME_METHOD && a && a->expected == FRAME_BODY && !a->message) {
        finish(s, found, a); /* A client that learns of the refusal may give up on the body. */
        on_method(s, found, channel, payload, payload_size);
    } else if (type != expected) {
        if (type != FRAME_HEARTBEAT || channel) fault(s, found, channel, FAULT_UNEXPECTED_FRAME, expected, type);
    } else if (type == FRAME_METHOD) {
        on_method(s, found, channel, payload, payload_size);
    } else {
        on_header(s, found, a, payload, payload_size);
    }
    return (size_t)payload_size + FRAME_OVERHEAD;
}

static size_t protocol_header(frame_scanner *s, events *found, const uint8_t *data, size_t size) {
    if (size < 8 && !memcmp(data, "AMQP", least(size, 4))) return 0;
    size = least(size, 8);
    events_add(found, EVENT_PROTOCOL_HEADER, s->base.source);
    events_attach(found, data, size);
    s->base.mode = SCAN_HANDSHAKE;
    s->base.stopped = true;
    return size;
}

static size_t feed(scanner *base, events *found, const uint8_t *data, size_t size) {
    frame_scanner *s = (frame_scanner *)base;
    size_t at = 0, step = 1;
    uint64_t enough = found->count + EVENTS_SHARE;
    for (base->stopped = base->had_its_share = false; at < size && step && !base->stopped && !scanner_is_still(base); at += step) {
        if ((s->base.had_its_share = found->count >= enough)) break;
        if (s->base.mode == SCAN_DEAF) return size;
        if (s->in_body) step = continue_body(s, found, data + at, size - at);
        else if (s->base.mode == SCAN_PROTOCOL_HEADER) step = protocol_header(s, found, data + at, size - at);
        else step = next_frame(s, found, data + at, size - at);
    }
    return at;
}

static uint64_t held(const scanner *base) {
    const frame_scanner *s = (const frame_scanner *)base;
    uint64_t size = s->unfinished_size;
    for (uint32_t i = 0; i < s->base.unfinished_count; i++)
        if (s->unfinished[i].message) size -= s->unfinished[i].body_left;
    return size;
}

static void destroy(scanner *base) {
    frame_scanner *s = (frame_scanner *)base;
    for (uint32_t i = 0; i < s->base.unfinished_count; i++) message_release(s->unfinished[i].message);
    free(s->unfinished);
    free(s);
}

scanner *amqp091_scanner_new(void) {
    static const scanner_functions functions = {feed, body_window, advance, held, destroy, FRAME_OVERHEAD};
    frame_scanner *s = or_die(calloc(1, sizeof *s));
    s->base.functions = &functions;
    return &s->base;
}

void amqp091_set_limits(scanner *base, uint32_t frame_max, uint64_t body_max) {
    frame_scanner *s = (frame_scanner *)base;
    s->frame_max = frame_max, s->body_max = body_max;
}

uint32_t amqp091_frame_max(const scanner *base) { return ((const frame_scanner *)base)->frame_max; }
