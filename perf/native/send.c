#include <errno.h>
#include <sys/socket.h>

#include "peer.h"

/* From this size on, a system call of its own is cheaper for a message than a copy. */
enum { TAIL_COPY_MAX = 32 * 1024 };

static uint8_t *put(uint8_t *at, const void *from, size_t size) {
    memcpy(at, from, size);
    return at + size;
}

static uint8_t *put_method_start(uint8_t *at, uint32_t method, size_t payload_size) {
    uint32_t fields[] = {htobe32((uint32_t)payload_size), htobe32(method)};
    at = put(at, (uint8_t[]){FRAME_METHOD, 0, CHANNEL}, 3);
    return put(at, fields, sizeof fields);
}

/* Eight hex digits, in memory order. */
static uint64_t hex_digits(uint32_t value) {
    uint64_t digits = value;
    digits = (digits | digits << 16) & 0x0000FFFF0000FFFFu;
    digits = (digits | digits << 8) & 0x00FF00FF00FF00FFu;
    digits = (digits | digits << 4) & 0x0F0F0F0F0F0F0F0Fu;
    uint64_t letters = (digits + 0x0606060606060606u) >> 4 & 0x0101010101010101u;
    return htobe64(digits + 0x3030303030303030u + letters * ('a' - '9' - 1));
}

static void put_message(perf_engine *engine, peer *p, const perf_template *template, const stamp *s) {
    bool copies_tail = template->tail_size <= TAIL_COPY_MAX || receives(p) || engine->plan.commit_every;
    uint8_t *at = perf_extend(engine, &p->output, template->head_size + (copies_tail ? template->tail_size : 0));
    if (!at) return;
    uint8_t *head_end = put(at, template->head, template->head_size);
    memcpy(head_end - sizeof *s, s, sizeof *s);
    uint64_t publisher = hex_digits((uint32_t)s->publisher << 16), sequence = hex_digits(s->sequence);
    for (size_t i = 0; i < template->id_count; i++)
        put(put(at + template->id_at[i], &publisher, PERF_ID_SIZE - sizeof sequence), &sequence, sizeof sequence);
    if (template->turn_at) put(at + template->turn_at, &(uint64_t){hex_digits(s->sequence % engine->plan.turn_count)}, 8);
    if (copies_tail) {
        memcpy(head_end, template->tail, template->tail_size);
    } else {
        p->tail = template->tail;
        p->tail_size = template->tail_size;
    }
}

void perf_ack(perf_engine *engine, peer *p) {
    enum { PAYLOAD_SIZE = 13 };
    uint8_t *at = perf_extend(engine, &p->output, FRAME_PREFIX + PAYLOAD_SIZE + 1);
    if (!at) return;
    uint64_t tag = htobe64(p->last_tag);
    at = put(put_method_start(at, METHOD(60, 80), PAYLOAD_SIZE), &tag, sizeof tag);
    at[0] = p->unacked > 1;
    at[1] = FRAME_END;
    p->unacked = 0;
}

void perf_reject(perf_engine *engine, peer *p) {
    enum { PAYLOAD_SIZE = 13 };
    uint8_t *at = perf_extend(engine, &p->output, FRAME_PREFIX + PAYLOAD_SIZE + 1);
    if (!at) return;
    uint64_t tag = htobe64(p->arrival.tag);
    put(put(put_method_start(at, METHOD(60, 90), PAYLOAD_SIZE), &tag, sizeof tag), (uint8_t[]){0, FRAME_END}, 2);
}

void perf_commit(perf_engine *engine, peer *p) {
    enum { PAYLOAD_SIZE = 4 };
    uint8_t *at = perf_extend(engine, &p->output, FRAME_PREFIX + PAYLOAD_SIZE + 1);
    if (at) *put_method_start(at, METHOD(90, 20), PAYLOAD_SIZE) = FRAME_END;
}

void perf_reply(perf_engine *engine, peer *p) {
    const arrival *request = &p->arrival;
    size_t payload_size = 9u + request->reply_to_size;
    uint8_t *at = perf_extend(engine, &p->output, FRAME_PREFIX + payload_size + 1);
    if (!at) return;
    at = put_method_start(at, METHOD(60, 40), payload_size);
    at = put(at, (uint8_t[]){0, 0, 0, request->reply_to_size}, 4); /* No ticket; the default exchange. */
    at = put(at, request->reply_to, request->reply_to_size);
    at[0] = 0;
    at[1] = FRAME_END;
    put_message(engine, p, &p->role.templates[request->stamp.sequence % p->role.template_count], &request->stamp);
}

uint64_t perf_next_due_ns(const perf_engine *engine, const peer *p) {
    return p->first_due_ns + (uint64_t)((double)p->published * engine->plan.publish_gap_ns);
}

/* How many more messages the limit and the windows allow. */
static uint64_t allowance(const perf_engine *engine, const peer *p) {
    const perf_plan *plan = &engine->plan;
    uint64_t end = plan->publish_limit ? plan->publish_limit : UINT64_MAX;
    if (plan->window) end = least(end, p->completed + plan->window);
    if (plan->commit_every) end = least(end, (p->commits_done + 1) * plan->commit_every);
    if (plan->confirm_window) {
        end = least(end, p->confirm_count + plan->confirm_window);
        end = least(end, p->confirmed_below + engine->confirm_mask + 1);
    }
    return end - p->published;
}

/* Returns whether it stopped only because the batch was full. */
static bool fill_batch(perf_engine *engine, peer *p) {
    uint64_t allowed = allowance(engine, p);
    if (!allowed) return false;
    uint64_t now_ns = clock_ns();
    stamp s = {.run_id = engine->plan.run_id, .publisher = p->publisher, .sent_ns = now_ns};
    for (; allowed && p->output.size < BATCH_SIZE && !p->tail_size; allowed--) {
        /* A paced message carries the time it was due, so a stall counts against all that it held up. */
        if (engine->plan.publish_gap_ns > 0 && (s.sent_ns = perf_next_due_ns(engine, p)) > now_ns) {
            engine->pace_ns = least(engine->pace_ns, s.sent_ns);
            return false;
        }
        s.sequence = (uint32_t)p->published;
        uint32_t turn = p->role.template_count > 1 ? s.sequence % p->role.template_count : 0;
        put_message(engine, p, &p->role.templates[turn], &s);
        if (engine->fault.status != PERF_RUNNING) return false;
        if (p->unconfirmed_ns) p->unconfirmed_ns[p->published & engine->confirm_mask] = s.sent_ns;
        engine->totals.published++;
        engine->totals.published_digest += digest(&s);
        if (++p->published == engine->plan.publish_limit) engine->publishers_done++;
        if (engine->plan.commit_every && p->published % engine->plan.commit_every == 0) perf_commit(engine, p);
    }
    return allowed > 0;
}

/* The bytes taken, or 0 when the socket is full or has failed. */
static size_t write_some(perf_engine *engine, peer *p) {
    uint8_t *from = p->output.bytes + p->output_sent;
    size_t size = p->output.size - p->output_sent;
    int64_t sent;
    if (p->role.tls) {
        sent = size ? engine->plan.tls_send(p->role.tls, from, size)
                    : engine->plan.tls_send(p->role.tls, p->tail, p->tail_size);
        errno = EPIPE;
    } else if (p->tail_size) {
        struct iovec parts[] = {{from, size}, {(void *)p->tail, p->tail_size}};
        sent = sendmsg(p->role.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    } else {
        sent = send(p->role.fd, from, size, MSG_NOSIGNAL);
    }
    if (sent >= 0) return (size_t)sent;
    /* A broken socket is left to the reading side, where the broker's reason may be waiting. */
    if (errno != EAGAIN && errno != EINTR && errno != EPIPE && errno != ECONNRESET)
        perf_fail(engine, PERF_SYSTEM_ERROR);
    return 0;
}

void perf_flush(perf_engine *engine, peer *p) {
    if (!p->output.size) return;
    size_t sent = write_some(engine, p);
    size_t of_output = least(sent, p->output.size - p->output_sent);
    p->output_sent += of_output;
    if (sent > of_output) {
        p->tail += sent - of_output;
        p->tail_size -= sent - of_output;
    }
    bool unflushed = p->output_sent < p->output.size || p->tail_size;
    if (!unflushed) p->output.size = p->output_sent = 0;
    if (unflushed == p->unflushed) return;
    p->unflushed = unflushed;
    if (unflushed)
        engine->unflushed_count++;
    else
        engine->unflushed_count--;
    perf_watch(engine, p);
}

void perf_send(perf_engine *engine, peer *p) {
    perf_flush(engine, p);
    if (p->unflushed || !p->role.publishes || engine->stopped) return;
    bool has_more = fill_batch(engine, p);
    perf_flush(engine, p);
    if (has_more && !p->unflushed) perf_wake(engine, p);
}
