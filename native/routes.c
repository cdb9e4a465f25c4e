#include "routes.h"

#include "crc32c.h"

#define PLACES (1u << 16)
#define PROBES 8
#define PLANS_SIZE_MAX (2u << 20)

typedef struct {
    tally *counts;
    uint32_t scope, route_size, outbox_count;
    uint32_t outboxes[]; /* The route's bytes follow them. */
} plan;

static void forget_plans(routes *r) {
    if (r->plans_size) memset(r->places, 0, PLACES * sizeof *r->places);
    r->plans_size = 0;
}

void routes_forget(routes *r) {
    forget_plans(r);
    r->outbox_count = r->touched_count = 0;
}

void routes_free(routes *r) {
    free(r->touched);
    free(r->outboxes);
    free(r->queue_ids);
    free(r->places);
    free(r->plans);
}

uint32_t routes_add_outbox(routes *r, batch *outbox, uint64_t queue_id) {
    if (r->outbox_count == r->outbox_capacity) {
        r->outbox_capacity = (uint32_t)most(64, 2 * r->outbox_capacity);
        r->outboxes = or_die(realloc(r->outboxes, r->outbox_capacity * sizeof *r->outboxes));
        r->touched = or_die(realloc(r->touched, r->outbox_capacity * sizeof *r->touched));
        r->queue_ids = or_die(realloc(r->queue_ids, r->outbox_capacity * sizeof *r->queue_ids));
    }
    r->outboxes[r->outbox_count] = outbox;
    r->queue_ids[r->outbox_count] = queue_id;
    return r->outbox_count++;
}

uint32_t routes_take_touched(routes *r) {
    uint32_t count = r->touched_count;
    r->touched_count = 0;
    return count;
}

static inline bool covers(const plan *p, uint32_t scope, const message *m) {
    return p->scope == scope && p->route_size == m->head.route_size &&
           !memcmp(p->outboxes + p->outbox_count, m->bytes, p->route_size);
}

/* Where this route's plan is, or would go. */
static uint32_t *place_of(routes *r, uint32_t scope, const message *m, const plan **known) {
    uint32_t hash = crc32c(scope, m->bytes, m->head.route_size) * 2654435761u >> 16;
    *known = NULL;
    for (uint32_t probe = 0; probe < PROBES; probe++) {
        uint32_t *place = &r->places[(hash + probe) % PLACES];
        if (!*place) return place;
        const plan *found = (const plan *)(r->plans + *place);
        if (!covers(found, scope, m)) continue;
        *known = found;
        return place;
    }
    return &r->places[hash % PLACES];
}

static void remember_plan(routes *r, uint32_t scope, const message *m, const uint32_t *outboxes, uint32_t count,
                          tally *counts) {
    size_t size = (sizeof(plan) + count * sizeof *outboxes + m->head.route_size + 7) / 8 * 8;
    if (!r->places) r->places = or_die(calloc(PLACES, sizeof *r->places));
    if (r->plans_size > PLANS_SIZE_MAX) forget_plans(r);
    size_t at = most(r->plans_size, 8);
    if (at + size > r->plans_capacity) {
        r->plans_capacity = 2 * (at + size);
        r->plans = or_die(realloc(r->plans, r->plans_capacity));
    }
    plan *p = (plan *)(r->plans + at);
    *p = (plan){counts, scope, m->head.route_size, count};
    store_bytes(store_bytes((uint8_t *)p->outboxes, outboxes, count * sizeof *outboxes), m->bytes, p->route_size);
    const plan *known;
    *place_of(r, scope, m, &known) = (uint32_t)at;
    r->plans_size = at + size;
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

void routes_place(routes *r, uint32_t scope, batch *from, uint64_t tag, const uint32_t *outboxes,
                  uint32_t outbox_count, tally *counts, bool remember, route_counts *channel) {
    entry *e = batch_at(from, 0);
    if (!e) return;
    if (remember) remember_plan(r, scope, e->message, outboxes, outbox_count, counts);
    e->tag = tag;
    send_to(r, e, outboxes, outbox_count, counts, channel);
    count_run(r, channel, counts, outboxes, outbox_count, 1);
    batch_forget(from, 1);
}

uint64_t routes_scatter(routes *r, uint32_t scope, batch *from, uint64_t count, uint64_t first_tag,
                        unsigned stop_flags, route_counts *channel) {
    if (!r->plans_size) return 0;
    batch_squeeze(from);
    const plan *known = NULL;
    uint64_t sent = 0, counted = 0;
    for (count = least(count, from->count); sent < count; sent++) {
        entry *e = batch_slot(from, sent);
        if (e->message->head.flags & stop_flags) break;
        if (!known || !covers(known, scope, e->message)) {
            if (known) count_run(r, channel, known->counts, known->outboxes, known->outbox_count, sent - counted);
            counted = sent;
            place_of(r, scope, e->message, &known);
        }
        if (!known) break;
        e->tag = first_tag + sent;
        send_to(r, e, known->outboxes, known->outbox_count, known->counts, channel);
    }
    if (known) count_run(r, channel, known->counts, known->outboxes, known->outbox_count, sent - counted);
    batch_forget(from, sent);
    return sent;
}
