/* Remembers where Python sent messages, and sorts those that follow into outboxes by that.
 * It holds answers and no rules. A message needs two, and either may be missing at any time:
 *   (scope, exchange) -> its reading: the scope may publish there, and this is what counts in a message;
 *   signature         -> outboxes.
 * A scope is a number that stands for someone's rights. Python takes a new one when they change. */
#pragma once
#include "batch.h"
#include "route_answers.h"
#include "route_counts.h"
#include "route_signature.h"

/* python: begin */
typedef struct {
    uint32_t *touched; /* The outboxes that were empty and no longer are. */
    uint32_t touched_count;
    batch **outboxes;  /* Not owned. Outbox 0 is for what has nowhere to go. */
    uint64_t *queue_ids; /* Of each outbox, or 0 if it is not counted. */
    uint32_t outbox_count, outbox_capacity;
    route_answers grants, plans; /* The two kinds of answer. */
    uint64_t picks;
    route_counts *totals; /* Not owned. */
    uint32_t size_bounds[8];
    uint64_t sizes[9], size_sum; /* Bodies up to each bound and above the last, and their bytes. */
} routes;

void routes_free(routes *r);
/* `number` is one that is in use, or the next. */
void routes_set_outbox(routes *r, uint32_t number, batch *outbox, uint64_t queue_id);
void routes_forget_uncounted(routes *r); /* The answers that have an outbox which is not counted. */

/* These two are about the first message of `from`. With `picks_one`, each like it goes to one outbox, by chance. */
void routes_remember(routes *r, uint64_t scope, bool key_is_checked, const route_reading *reading, batch *from,
                     const uint32_t *outboxes, uint32_t outbox_count, bool picks_one);
void routes_place(routes *r, batch *from, uint64_t tag, const uint32_t *outboxes, uint32_t outbox_count,
                  tally *counts, route_counts *channel);
/* Sends on messages until one has an unknown route or any of `stop_flags`, and returns how many.
 * They get consecutive tags. */
uint64_t routes_scatter(routes *r, uint64_t scope, batch *from, uint64_t count, uint64_t first_tag,
                        unsigned stop_flags, route_counts *channel);
uint32_t routes_take_touched(routes *r); /* How many of `touched` to read. */
/* python: end */
