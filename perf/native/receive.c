#include <errno.h>
#include <sys/socket.h>

#include "peer.h"

/* A paced consumer that fell behind, or waited for messages, may catch up by this much. */
enum { CATCH_UP_NS = 10000000 };
/* Of a body frame this large only the edges are read. The kernel drops the rest without a copy. */
enum { BULKY_FRAME_SIZE = 64 * 1024, EDGE_SIZE = 1024, BULKY_FRAMES_PER_TURN = 16 };

static uint32_t get32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return be32toh(value);
}

static uint64_t get64(const uint8_t *at) { return (uint64_t)get32(at) << 32 | get32(at + 4); }

static void record(uint64_t *histogram, uint64_t from_ns, uint64_t to_ns) {
    uint64_t ns = to_ns > from_ns ? to_ns - from_ns : 0;
    unsigned shift = (unsigned)(63 - __builtin_clzll(ns | 1u << PERF_STEP_BITS)) - PERF_STEP_BITS;
    histogram[least(((uint64_t)shift << PERF_STEP_BITS) + (ns >> shift), PERF_BUCKETS - 1)]++;
}

static void open_window(perf_engine *engine, const stamp *s) {
    peer *publisher = engine->publishers[s->publisher];
    if (!publisher) return;
    if (publisher->copies_seen) {
        uint32_t *seen = &publisher->copies_seen[s->sequence % engine->plan.window];
        if (++*seen < engine->plan.copies) return;
        *seen = 0;
    }
    publisher->completed++;
    if (!publisher->ready && !publisher->unflushed) perf_wake(engine, publisher);
}

static void check_delivery(perf_engine *engine, peer *p, uint64_t now_ns) {
    const perf_plan *plan = &engine->plan;
    perf_totals *totals = &engine->totals;
    const stamp *s = &p->arrival.stamp;
    totals->received++;
    if (p->arrival.size < sizeof *s || s->run_id != plan->run_id || s->publisher >= plan->publisher_count) return;

    const perf_shape *shape = &plan->shapes[plan->shape_count > 1 ? s->sequence % plan->shape_count : 0];
    uint32_t *next = &p->next_sequence[(size_t)s->publisher * plan->lane_count + shape->lane];
    /* Compared by distance, because a sequence wraps within the hour at full speed. */
    if (s->sequence - *next <= INT32_MAX)
        *next = s->sequence + 1;
    else if (!p->arrival.redelivered)
        totals->out_of_order++;
    totals->wrong_size += p->arrival.size != shape->size;
    totals->delivered++;
    totals->delivered_digest += digest(s);
    record(totals->latency, s->sent_ns, now_ns);
    if (plan->window) open_window(engine, s);
}

static void limit_consumer(perf_engine *engine, peer *p, uint64_t now_ns) {
    if (++p->received == engine->plan.consume_limit) {
        engine->consumers_done++;
        p->resume_ns = NEVER;
        p->paused = true;
    } else if (engine->plan.consume_gap_ns > 0) {
        if (p->resume_ns + CATCH_UP_NS < now_ns) p->resume_ns = now_ns - CATCH_UP_NS;
        p->resume_ns += (uint64_t)engine->plan.consume_gap_ns;
        p->paused = p->resume_ns > now_ns;
        if (p->paused) engine->pace_ns = least(engine->pace_ns, p->resume_ns);
    }
}

static void on_message(perf_engine *engine, peer *p, uint64_t now_ns) {
    p->arrival.awaits = AWAIT_METHOD;
    if (p->arrival.returned) {
        engine->totals.returned++;
        return;
    }
    if (p->role.rejects) {
        perf_reject(engine, p);
        return;
    }
    if (p->role.responds) {
        perf_reply(engine, p);
    } else {
        check_delivery(engine, p, now_ns);
        limit_consumer(engine, p, now_ns);
    }
    if (!engine->plan.ack_every) return;
    p->last_tag = p->arrival.tag;
    if (++p->unacked >= engine->plan.ack_every || engine->stopped) perf_ack(engine, p);
}

static bool on_confirm(perf_engine *engine, peer *p, const uint8_t *fields, uint64_t *total, uint64_t now_ns) {
    uint64_t tag = get64(fields), mask = engine->confirm_mask;
    bool multiple = fields[8] & 1;
    if (multiple && !tag) tag = p->published;
    if (!p->unconfirmed_ns || tag > p->published) return false;
    if (!multiple && (tag <= p->confirmed_below || !p->unconfirmed_ns[(tag - 1) & mask])) return false;
    for (uint64_t sequence = multiple ? p->confirmed_below : tag - 1; sequence < tag; sequence++) {
        uint64_t *sent_ns = &p->unconfirmed_ns[sequence & mask];
        if (!*sent_ns) continue;
        record(engine->totals.confirm_latency, *sent_ns, now_ns);
        *sent_ns = 0;
        p->confirm_count++;
        ++*total;
    }
    while (p->confirmed_below < p->published && !p->unconfirmed_ns[p->confirmed_below & mask]) p->confirmed_below++;
    if (!p->unflushed) perf_wake(engine, p);
    return true;
}

/* Each on_ function below returns false for a frame that breaks the protocol. */
static bool on_method(perf_engine *engine, peer *p, const uint8_t *payload, size_t size, uint64_t now_ns) {
    arrival *a = &p->arrival;
    if (size < 4) return false;
    uint32_t method = get32(payload);
    if (method == METHOD(60, 60) || method == METHOD(60, 50)) { /* basic.deliver, basic.return */
        if (a->awaits != AWAIT_METHOD) return false;
        a->awaits = AWAIT_HEADER;
        a->returned = method == METHOD(60, 50);
        if (a->returned) return true;
        if (size < 5 || size < 14u + payload[4]) return false;
        a->tag = get64(payload + 5 + payload[4]);
        a->redelivered = payload[13 + payload[4]] & 1;
        return receives(p);
    }
    switch (method) {
    case METHOD(60, 80): /* basic.ack */
        return size >= 13 && on_confirm(engine, p, payload + 4, &engine->totals.confirmed, now_ns);
    case METHOD(60, 120): /* basic.nack */
        return size >= 13 && on_confirm(engine, p, payload + 4, &engine->totals.nacked, now_ns);
    case METHOD(90, 21): /* tx.commit-ok */
        p->commits_done++;
        if (!p->unflushed) perf_wake(engine, p);
        return engine->plan.commit_every;
    case METHOD(10, 60): /* connection.blocked */
        engine->totals.blocked++;
        return true;
    case METHOD(10, 61): /* connection.unblocked */
        return true;
    default:
        if (FRAME_PREFIX + size + 1 > sizeof engine->fault.method) return false;
        if (engine->fault.status != PERF_RUNNING) return true;
        engine->fault.method_size = FRAME_PREFIX + size + 1;
        memcpy(engine->fault.method, payload - FRAME_PREFIX, engine->fault.method_size);
        perf_fail(engine, PERF_STOPPED_BY_METHOD);
        return true;
    }
}

static bool read_reply_to(arrival *a, const uint8_t *header, size_t size) {
    /* The properties that come before reply-to, from the highest flag down. */
    static const enum { TEXT, TABLE, OCTET } kinds[] = {TEXT, TEXT, TABLE, OCTET, OCTET, TEXT};
    uint8_t flags = header[12];
    size_t at = 14;
    for (unsigned i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (!(flags & 0x80u >> i)) continue;
        if (at + (kinds[i] == TABLE ? 4 : 1) > size) return false;
        at += kinds[i] == TABLE ? 4 + (size_t)get32(header + at) : kinds[i] == TEXT ? 1u + header[at] : 1u;
    }
    if (!(flags & 0x02) || at >= size || header[at] >= size - at) return false;
    a->reply_to_size = header[at];
    memcpy(a->reply_to, header + at + 1, a->reply_to_size);
    return true;
}

static bool on_header(perf_engine *engine, peer *p, const uint8_t *payload, size_t size, uint64_t now_ns) {
    arrival *a = &p->arrival;
    if (a->awaits != AWAIT_HEADER || size < 14) return false;
    if (p->role.responds && !read_reply_to(a, payload, size)) return false;
    a->awaits = AWAIT_BODY;
    a->size = get64(payload + 4);
    a->size_seen = 0;
    if (!a->size) on_message(engine, p, now_ns);
    return true;
}

/* Bodies are never gathered: the stamp is kept and the rest is counted as it passes. */
static size_t pass_body(perf_engine *engine, peer *p, const uint8_t *at, size_t available, uint64_t now_ns) {
    arrival *a = &p->arrival;
    size_t size = least(available, a->frame_left - 1);
    if (!a->size_seen && size >= sizeof(stamp))
        memcpy(&a->stamp, at, sizeof(stamp));
    else if (a->size_seen < sizeof(stamp))
        memcpy((uint8_t *)&a->stamp + a->size_seen, at, least(size, sizeof(stamp) - a->size_seen));
    a->size_seen += size;
    a->frame_left -= size;
    if (size == available) return size;
    a->frame_left = 0;
    if (at[size] != (p->role.speaks_nats ? '\r' : FRAME_END))
        perf_fail(engine, PERF_MALFORMED);
    else if (a->size_seen == a->size)
        on_message(engine, p, now_ns);
    return size + 1;
}

/* Returns the size of the line, or 0 if it is not whole yet. The \n behind a body is an empty line. */
static size_t on_nats_line(perf_engine *engine, peer *p, const uint8_t *line, size_t available) {
    enum { LINE_MAX_SIZE = 4096 };
    const uint8_t *end = memchr(line, '\n', available);
    if (!end && available > LINE_MAX_SIZE) perf_fail(engine, PERF_MALFORMED);
    if (!end) return 0;
    size_t size = (size_t)(end - line) + 1;
    arrival *a = &p->arrival;
    if (size > 6 && !memcmp(line, "MSG ", 4)) {
        a->size = a->size_seen = 0;
        for (const uint8_t *at = (const uint8_t *)memrchr(line, ' ', size) + 1; *at >= '0' && *at <= '9'; at++)
            a->size = a->size * 10 + (uint64_t)(*at - '0');
        a->frame_left = a->size + 1;
        a->bulky = a->size >= BULKY_FRAME_SIZE;
        if (!p->role.consumes) perf_fail(engine, PERF_MALFORMED);
    } else if (size == 6 && !memcmp(line, "PING", 4)) {
        /* Not into the middle of a large body. The server asks again before it gives up. */
        uint8_t *at = p->tail_size ? NULL : perf_extend(engine, &p->output, 6);
        if (at) memcpy(at, "PONG\r\n", 6);
    } else if (*line == '-') {
        perf_fail(engine, PERF_HUNG_UP);
    }
    return size;
}

/* Returns how many bytes it used. What remains is less than a frame, unless the peer has paused. */
static size_t parse(perf_engine *engine, peer *p, const uint8_t *input, size_t input_size) {
    uint64_t now_ns = clock_ns();
    arrival *a = &p->arrival;
    size_t used = 0;
    while (used < input_size && !p->paused && engine->fault.status == PERF_RUNNING) {
        const uint8_t *frame = input + used;
        size_t available = input_size - used;
        if (a->frame_left) {
            used += pass_body(engine, p, frame, available, now_ns);
            continue;
        }
        if (p->role.speaks_nats) {
            size_t line_size = on_nats_line(engine, p, frame, available);
            if (!line_size) break;
            used += line_size;
            continue;
        }
        if (available < FRAME_PREFIX) break;
        size_t size = get32(frame + 3);
        bool valid = size <= PERF_FRAME_MAX - FRAME_PREFIX - 1;
        if (valid && frame[0] == FRAME_BODY) {
            valid = a->awaits == AWAIT_BODY && size <= a->size - a->size_seen;
            a->frame_left = size + 1;
            if (!a->size_seen) a->bulky = size >= BULKY_FRAME_SIZE && !p->role.tls;
            used += FRAME_PREFIX;
        } else if (valid) {
            if (available <= FRAME_PREFIX + size) break;
            const uint8_t *payload = frame + FRAME_PREFIX;
            valid = payload[size] == FRAME_END &&
                    (frame[0] == FRAME_METHOD   ? on_method(engine, p, payload, size, now_ns)
                     : frame[0] == FRAME_HEADER ? on_header(engine, p, payload, size, now_ns)
                                                : frame[0] == FRAME_HEARTBEAT);
            used += FRAME_PREFIX + size + 1;
        }
        if (!valid) perf_fail(engine, PERF_MALFORMED);
    }
    return used;
}

/* The bytes taken, or 0 when there are none yet or the stream has ended. */
static size_t read_some(perf_engine *engine, peer *p, uint8_t *into, size_t size, int flags) {
    int64_t taken;
    if (p->role.tls) {
        if ((taken = engine->plan.tls_receive(p->role.tls, into, size)) >= 0) return (size_t)taken;
    } else {
        if ((taken = recv(p->role.fd, into, size, flags)) > 0) return (size_t)taken;
        if (taken < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    }
    perf_fail(engine, PERF_HUNG_UP);
    return 0;
}

/* Returns whether it reached the frame's end byte. */
static bool skip_body(perf_engine *engine, peer *p) {
    arrival *a = &p->arrival;
    size_t skipped = read_some(engine, p, engine->input, a->frame_left - 1, MSG_TRUNC);
    a->size_seen += skipped;
    a->frame_left -= skipped;
    return a->frame_left == 1;
}

static void parse_unread(perf_engine *engine, peer *p) {
    size_t used = parse(engine, p, p->unread.bytes, p->unread.size);
    p->unread.size -= used;
    memmove(p->unread.bytes, p->unread.bytes + used, p->unread.size);
}

/* All peers read into one buffer, which therefore stays in the cache. True if more is worth reading now. */
static bool parse_socket(perf_engine *engine, peer *p) {
    const arrival *a = &p->arrival;
    if (a->bulky && a->frame_left > 1 && a->size_seen >= sizeof(stamp) && !skip_body(engine, p)) return false;
    size_t size = p->unread.size;
    size_t read_size = read_some(engine, p, engine->input + size, a->bulky ? EDGE_SIZE : BATCH_SIZE, 0);
    if (!read_size) return false;
    if (size) memcpy(engine->input, p->unread.bytes, size);
    size += read_size;
    size_t used = parse(engine, p, engine->input, size);
    p->unread.size = 0;
    uint8_t *into = used < size ? perf_extend(engine, &p->unread, size - used) : NULL;
    if (into) memcpy(into, engine->input + used, size - used);
    return a->bulky && read_size >= EDGE_SIZE;
}

void perf_receive(perf_engine *engine, peer *p) {
    if (p->unread.size) parse_unread(engine, p);
    for (int turn = 0; turn < BULKY_FRAMES_PER_TURN; turn++)
        if (p->paused || engine->fault.status != PERF_RUNNING || !parse_socket(engine, p)) break;
    if (!p->unflushed) perf_flush(engine, p);
    perf_watch(engine, p);
}
