/* Remembers where Python sent each (scope, exchange, key), and sorts messages into outboxes by that.
 * It holds answers and no rules. It is a cache: it forgets when full, and probes only a few places. */
#pragma once
#include "batch.h"
#include "route_counts.h"

/* python: begin */
typedef struct {
    uint64_t id; /* The exchange's, in route_counts. */
    uint64_t messages_in, messages_out;
} tally;

typedef struct {
    uint32_t *touched; /* The outboxes that were empty and no longer are. */
    uint32_t touched_count;
    batch **outboxes;  /* Not owned. Outbox 0 is for what has nowhere to go. */
    uint64_t *queue_ids; /* Of each outbox, or 0 if it is not counted. */
    uint32_t outbox_count, outbox_capacity;
    uint32_t *places;  /* A hash table of offsets into `plans`; 0 is free. */
    uint8_t *plans;
    size_t plans_size, plans_capacity;
    route_counts *totals; /* Not owned. */
    uint32_t size_bounds[8];
    uint64_t sizes[9], size_sum; /* Bodies up to each bound and above the last, and their bytes. */
} routes;

void routes_free(routes *r);
void routes_forget(routes *r); /* Plans and outboxes both. */
uint32_t routes_add_outbox(routes *r, batch *outbox, uint64_t queue_id);

/* Sends the first message of `from` to these outboxes and, if asked, remembers that for its route. */
void routes_place(routes *r, uint32_t scope, batch *from, uint64_t tag, const uint32_t *outboxes,
                  uint32_t outbox_count, tally *counts, bool remember, route_counts *channel);
/* Sends on messages until one has an unknown route or any of `stop_flags`, and returns how many.
 * They get consecutive tags. */
uint64_t routes_scatter(routes *r, uint32_t scope, batch *from, uint64_t count, uint64_t first_tag,
                        unsigned stop_flags, route_counts *channel);
uint32_t routes_take_touched(routes *r); /* How many of `touched` to read. */
/* python: end */
