#include "routes.h"

enum { TO_ALL, TO_ONE }; /* Kinds of plan. */

/* Kept as the numbers of an answer. */
typedef struct {
    const route_reading *reading;
    uint64_t reading_id;
    uint64_t key_is_checked;
} grant;

void routes_free(routes *r) {
    free(r->touched);
    free(r->outboxes);
    free(r->queue_ids);
    route_answers_clear(&r->grants);
    route_answers_clear(&r->plans);
}

void routes_set_outbox(routes *r, uint32_t number, batch *outbox, uint64_t queue_id) {
    if (number == r->outbox_count && r->outbox_count++ == r->outbox_capacity) {
        r->outbox_capacity = (uint32_t)most(64, 2 * r->outbox_capacity);
        r->outboxes = or_die(realloc(r->outboxes, r->outbox_capacity * sizeof *r->outboxes));
        r->touched = or_die(realloc(r->touched, r->outbox_capacity * sizeof *r->touched));
        r->queue_ids = or_die(realloc(r->queue_ids, r->outbox_capacity * sizeof *r->queue_ids));
    }
    r->outboxes[number] = outbox;
    r->queue_ids[number] = queue_id;
}

uint32_t routes_take_touched(routes *r) {
    uint32_t count = r->touched_count;
    r->touched_count = 0;
    return count;
}

static bool has_uncounted(const route_answer *plan, const void *queue_ids) {
    for (uint32_t i = 0; i < plan->count; i++)
        if (!((const uint64_t *)queue_ids)[plan->numbers[i]]) return true;
    return false;
}

void routes_forget_uncounted(routes *r) { route_answers_remove_if(&r->plans, has_uncounted, r->queue_ids); }

static inline void sign_exchange(signature *s, uint64_t scope, const message *m) {
    store_bytes(store_bytes(s->bytes, &scope, sizeof scope), m->bytes + 1, m->bytes[0]);
    s->size = sizeof scope + m->bytes[0];
}

static inline bool find_grant(routes *r, signature *s, grant *found) {
    const route_answer *answer = route_answers_find(&r->grants, s->bytes, s->size);
    if (answer) memcpy(found, answer->numbers, sizeof *found);
    return answer && found->reading->id == found->reading_id;
}

void routes_remember(routes *r, uint64_t scope, bool key_is_checked, const route_reading *reading, batch *from,
                     const uint32_t *outboxes, uint32_t outbox_count, bool picks_one) {
    entry *e = batch_at(from, 0);
    if (!e) return;
    signature s;
    grant given;
    sign_exchange(&s, scope, e->message);
    if (!find_grant(r, &s, &given)) {
        uint32_t numbers[sizeof given / sizeof(uint32_t)];
        memcpy(numbers, &(grant){reading, reading->id, key_is_checked}, sizeof numbers);
        route_answers_offer(&r->grants, s.bytes, s.size, numbers, sizeof numbers / sizeof *numbers, 0);
    }
    if (route_sign(&s, reading, scope, key_is_checked, e->message))
        route_answers_offer(&r->plans, s.bytes, s.size, outboxes, outbox_count, picks_one ? TO_ONE : TO_ALL);
}

static inline void count_both(routes *r, route_counts *channel, const tally *t, uint64_t what, uint64_t count) {
    route_counts_bump(r->totals, t->id, what, count);
    if (channel) route_counts_bump(channel, t->id, what, count);
}

/* For `count` consecutive messages that took the same way. */
static inline void count_run(routes *r, route_counts *channel, const tally *t, const uint32_t *outboxes,
                             uint32_t outbox_count, uint64_t count) {
    count_both(r, channel, t, COUNT_PUBLISHED, count);
    for (uint32_t i = 0; i < outbox_count; i++)
        if (r->queue_ids[outboxes[i]]) count_both(r, channel, t, r->queue_ids[outboxes[i]], count);
    if (channel && channel->confirming) route_counts_await(channel, t->id, count);
}

/* Uses up the entry's reference. */
static inline void send_to(routes *r, const entry *e, const uint32_t *outboxes, uint32_t count, tally *counts,
                           route_counts *channel) {
    static const uint32_t nowhere = 0;
    counts->messages_in++;
    counts->messages_out += count;
    const message_head *head = &e->message->head;
    size_t bucket = 0;
    while (bucket < sizeof r->size_bounds / sizeof *r->size_bounds && head->body_size > r->size_bounds[bucket]) bucket++;
    r->sizes[bucket]++;
    r->size_sum += head->body_size;
    if (!count) {
        count_both(r, channel, counts, head->flags & MESSAGE_MANDATORY ? COUNT_RETURNED : COUNT_DROPPED, 1);
        outboxes = &nowhere, count = 1;
    }
    e->message->references += count - 1;
    for (uint32_t i = 0; i < count; i++) {
        batch *outbox = r->outboxes[outboxes[i]];
        if (!outbox->count && r->touched_count < r->outbox_capacity) r->touched[r->touched_count++] = outboxes[i];
        batch_push(outbox, e);
    }
}

void routes_place(routes *r, batch *from, uint64_t tag, const uint32_t *outboxes, uint32_t outbox_count,
                  tally *counts, route_counts *channel) {
    entry *e = batch_at(from, 0);
    if (!e) return;
    e->tag = tag;
    send_to(r, e, outboxes, outbox_count, counts, channel);
    count_run(r, channel, counts, outboxes, outbox_count, 1);
    batch_forget(from, 1);
}

/* The way of the last message. */
typedef struct {
    const message *message;
    grant grant;
    const route_answer *plan;
} way;

static inline bool goes_alike(const way *last, const message *m) {
    const message *before = last->message;
    if (!before || before->head.route_size != m->head.route_size) return false;
    size_t size = m->head.route_size;
    if (route_signs_properties(last->grant.reading, m) || route_signs_properties(last->grant.reading, before)) {
        if (before->head.properties_size != m->head.properties_size || before->head.flags != m->head.flags) return false;
        size += m->head.properties_size;
    }
    return !memcmp(before->bytes, m->bytes, size);
}

static inline const route_answer *find_plan(routes *r, uint64_t scope, way *last, message *m) {
    const message *before = last->message;
    signature s;
    if (!before || before->bytes[0] != m->bytes[0] || memcmp(before->bytes + 1, m->bytes + 1, m->bytes[0])) {
        sign_exchange(&s, scope, m);
        if (!find_grant(r, &s, &last->grant)) return NULL;
    }
    last->message = m;
    if (!route_sign(&s, last->grant.reading, scope, last->grant.key_is_checked, m)) return NULL;
    return route_answers_find(&r->plans, s.bytes, s.size);
}

uint64_t routes_scatter(routes *r, uint64_t scope, batch *from, uint64_t count, uint64_t first_tag,
                        unsigned stop_flags, route_counts *channel) {
    batch_squeeze(from);
    way last = {0};
    tally *counts = NULL;
    uint64_t sent = 0, counted = 0;
    for (count = least(count, from->count); sent < count; sent++) {
        entry *e = batch_slot(from, sent);
        if (e->message->head.flags & stop_flags) break;
        if (!goes_alike(&last, e->message)) {
            const route_answer *plan = find_plan(r, scope, &last, e->message);
            if (!plan) break;
            if (sent > counted && last.plan != plan) {
                count_run(r, channel, counts, last.plan->numbers, last.plan->count, sent - counted);
                counted = sent;
            }
            last.plan = plan;
            counts = last.grant.reading->counts;
        }
        e->tag = first_tag + sent;
        if (last.plan->kind == TO_ALL) {
            send_to(r, e, last.plan->numbers, last.plan->count, counts, channel);
            continue;
        }
        const uint32_t *picked = &last.plan->numbers[route_mix(route_mix(++r->picks, 0), 0) % last.plan->count];
        send_to(r, e, picked, 1, counts, channel);
        count_run(r, channel, counts, picked, 1, 1);
        counted++;
    }
    if (sent > counted) count_run(r, channel, counts, last.plan->numbers, last.plan->count, sent - counted);
    batch_forget(from, sent);
    return sent;
}
