#include "batch.h"

#include <stddef.h>

#define CAPACITY_MIN 4
#define CAPACITY_KEPT 16 /* An emptied batch keeps this much, so thousands of idle queues stay small. */

static uint64_t used(const batch *b) { return b->count + b->holes; }

static void resize(batch *b, uint64_t wanted) {
    uint64_t capacity = CAPACITY_MIN, count = used(b);
    while (capacity < wanted) capacity *= 2;
    entry *slots = or_die(malloc(capacity * sizeof *slots));
    if (count) {
        uint64_t before_wrap = least(count, b->capacity - b->first);
        memcpy(slots, b->slots + b->first, before_wrap * sizeof *slots);
        memcpy(slots + before_wrap, b->slots, (count - before_wrap) * sizeof *slots);
    }
    free(b->slots);
    b->slots = slots;
    b->capacity = capacity;
    b->first = 0;
}

static void reserve(batch *b, uint64_t more) {
    if (used(b) + more > b->capacity) resize(b, used(b) + more);
}

static void shrink(batch *b) {
    if (b->capacity <= CAPACITY_KEPT) return;
    if (!used(b)) {
        free(b->slots);
        *b = (batch){0};
    } else if (b->capacity > 4096 && used(b) < b->capacity / 8) {
        resize(b, used(b) * 2);
    }
}

static inline void count_in(batch *b, const entry *e) {
    b->count++;
    b->size += e->size;
    b->body_size += e->body_size;
}

static inline void count_out(batch *b, const entry *e) {
    b->count--;
    b->size -= e->size;
    b->body_size -= e->body_size;
}

void batch_push(batch *b, const entry *e) {
    reserve(b, 1);
    *batch_slot(b, used(b)) = *e;
    count_in(b, e);
}

static void push_copy(batch *b, const entry *e) {
    message_share(e->message);
    batch_push(b, e);
}

/* Moves an entry to `to`, or drops it if that is NULL, and leaves a hole. */
static void extract(batch *to, batch *from, entry *e) {
    if (to) batch_push(to, e);
    else message_release(e->message);
    count_out(from, e);
    from->holes++;
    e->message = NULL;
    e->flags = ENTRY_HOLE;
}

static void merge_unmerged(batch *b) {
    batch late = {0};
    for (uint64_t at = b->count - b->unmerged, end = b->count; at < end; at++) {
        batch_push(&late, batch_slot(b, at));
        count_out(b, batch_slot(b, at));
    }
    b->unmerged = 0;
    batch_merge(b, &late);
    batch_free(&late);
}

void batch_squeeze(batch *b) {
    if (b->unmerged) merge_unmerged(b);
    if (!b->holes) return;
    for (uint64_t from = 0, to = 0; to < b->count; from++)
        if (!(batch_slot(b, from)->flags & ENTRY_HOLE)) *batch_slot(b, to++) = *batch_slot(b, from);
    b->holes = 0;
    shrink(b);
}

void batch_forget(batch *b, uint64_t count) {
    if (!count) return;
    if (count == b->count) b->count = b->size = b->body_size = 0;
    else for (uint64_t i = 0; i < count; i++) count_out(b, batch_slot(b, i));
    b->first = (b->first + count) & (b->capacity - 1);
    shrink(b);
}

static uint64_t clamp(batch *b, uint64_t count) {
    batch_squeeze(b);
    return least(count, b->count);
}

void batch_free(batch *b) {
    batch_drop(b, UINT64_MAX);
    free(b->slots);
    *b = (batch){0};
}

uint64_t batch_count(const batch *b) { return b->count; }
uint64_t batch_size(const batch *b) { return b->size; }
uint64_t batch_body_size(const batch *b) { return b->body_size; }

entry *batch_at(batch *b, uint64_t position) {
    return position < clamp(b, UINT64_MAX) ? batch_slot(b, position) : NULL;
}

void batch_replace(batch *b, entry *e, message *m) {
    message_release(e->message);
    count_out(b, e);
    entry_attach(e, m);
    count_in(b, e);
}

uint64_t batch_move(batch *to, batch *from, uint64_t count) {
    count = clamp(from, count);
    if (count == from->count && !used(to)) {
        batch empty = *to;
        *to = *from;
        *from = empty;
        return to->size;
    }
    uint64_t before = to->size;
    reserve(to, count);
    for (uint64_t i = 0; i < count; i++) batch_push(to, batch_slot(from, i));
    batch_forget(from, count);
    return to->size - before;
}

uint64_t batch_copy(batch *to, batch *from, uint64_t position, uint64_t count) {
    position = clamp(from, position);
    count = least(count, from->count - position);
    uint64_t before = to->size;
    reserve(to, count);
    for (uint64_t i = 0; i < count; i++) push_copy(to, batch_slot(from, position + i));
    return to->size - before;
}

uint64_t batch_drop(batch *from, uint64_t count) {
    count = clamp(from, count);
    uint64_t before = from->size;
    for (uint64_t i = 0; i < count; i++) message_release(batch_slot(from, i)->message);
    batch_forget(from, count);
    return before - from->size;
}

uint64_t batch_lend(batch *to, batch *held, batch *from, uint64_t count, uint64_t first_tag) {
    count = clamp(from, count);
    if (held) reserve(held, count);
    for (uint64_t i = 0; held && i < count; i++) {
        batch_slot(from, i)->tag = first_tag + i;
        push_copy(held, batch_slot(from, i));
    }
    return batch_move(to, from, count);
}

#define EACH(e, b) \
    batch_squeeze(b); \
    entry *e; \
    for (uint64_t i = 0, total = (b)->count; i < total && (e = batch_slot(b, i)); i++)

unsigned batch_stamp(batch *b, uint64_t first_index, uint32_t epoch, uint64_t now_ms) {
    unsigned flags = 0;
    EACH(e, b) {
        e->index = first_index + i;
        e->epoch = epoch;
        e->enqueued_ms = now_ms;
        e->returns = e->flags = 0;
        if (e->message) flags |= e->message->head.flags;
    }
    return flags;
}

void batch_mark(batch *b, uint64_t below_index, unsigned flags, unsigned returns) {
    EACH(e, b) {
        if (e->index >= below_index) continue;
        e->flags |= (uint8_t)flags;
        e->returns = (uint16_t)least((uint64_t)e->returns + returns, UINT16_MAX);
    }
}

uint64_t batch_copy_unstored(batch *to, batch *from, unsigned message_flags, unsigned store_flag) {
    uint64_t before = to->count;
    EACH(e, from) {
        if (e->flags & (ENTRY_IN_PERSISTENT | ENTRY_IN_TRANSIENT) || !e->message) continue;
        if ((e->message->head.flags & message_flags) != message_flags) continue;
        e->flags |= (uint8_t)store_flag;
        push_copy(to, e);
    }
    return to->count - before;
}

static unsigned priority_of(const entry *e, unsigned absent) {
    return e->message && e->message->head.flags & MESSAGE_HAS_PRIORITY ? e->message->head.priority : absent;
}

void batch_move_priorities(batch *to, batch *from, unsigned lowest, unsigned highest, unsigned absent) {
    EACH(e, from) if (priority_of(e, absent) >= lowest && priority_of(e, absent) <= highest) extract(to, from, e);
    batch_squeeze(from);
}

unsigned batch_top_priority(batch *b, unsigned absent) {
    uint64_t top = 0;
    EACH(e, b) top = most(top, priority_of(e, absent));
    return (unsigned)top;
}

void batch_move_flagged(batch *to, batch *from, unsigned message_flags) {
    EACH(e, from) if (e->message && e->message->head.flags & message_flags) extract(to, from, e);
    batch_squeeze(from);
}

void batch_move_returned(batch *to, batch *from, unsigned returns_min) {
    EACH(e, from) if (e->returns >= returns_min) extract(to, from, e);
    batch_squeeze(from);
}

static inline uint64_t key_at(const batch *b, uint64_t position, size_t key) {
    return *(const uint64_t *)((const char *)batch_slot(b, position) + key);
}

/* The first position, holes included, whose key is at least `wanted`. */
static uint64_t search(const batch *b, size_t key, uint64_t wanted) {
    uint64_t low = 0, high = used(b);
    if (!high || key_at(b, 0, key) >= wanted) return 0;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (key_at(b, middle, key) < wanted) low = middle + 1;
        else high = middle;
    }
    return low;
}

static uint64_t take(batch *to, batch *from, size_t key, uint64_t first, uint64_t end) {
    uint64_t before = from->count;
    if (from->unmerged) merge_unmerged(from);
    if (to && before && key_at(from, 0, key) >= first && key_at(from, used(from) - 1, key) < end) {
        batch_move(to, from, before);
        return before;
    }
    for (uint64_t i = search(from, key, first); i < used(from) && key_at(from, i, key) < end; i++)
        if (!(batch_slot(from, i)->flags & ENTRY_HOLE)) extract(to, from, batch_slot(from, i));
    for (; from->holes && batch_slot(from, 0)->flags & ENTRY_HOLE; from->holes--)
        from->first = (from->first + 1) & (from->capacity - 1);
    if (from->holes > from->count) batch_squeeze(from);
    shrink(from);
    return before - from->count;
}

uint64_t batch_take_tags(batch *to, batch *from, uint64_t first, uint64_t end) {
    return take(to, from, offsetof(entry, tag), first, end);
}

uint64_t batch_take_indexes(batch *to, batch *from, uint64_t first, uint64_t end) {
    return take(to, from, offsetof(entry, index), first, end);
}

uint64_t batch_count_below(batch *b, uint64_t index) {
    batch_squeeze(b);
    return search(b, offsetof(entry, index), index);
}

static int by_index(const void *a, const void *b) {
    uint64_t left = ((const entry *)a)->index, right = ((const entry *)b)->index;
    return (left > right) - (left < right);
}

static void sort(batch *b) {
    for (uint64_t i = 1; i < b->count; i++) {
        if (batch_slot(b, i - 1)->index <= batch_slot(b, i)->index) continue;
        resize(b, b->count);
        qsort(b->slots, b->count, sizeof(entry), by_index);
        return;
    }
}

void batch_merge(batch *to, batch *from) {
    uint64_t count = clamp(from, UINT64_MAX), had = clamp(to, UINT64_MAX);
    if (!count) return;
    sort(from);
    if (!had || batch_slot(to, had - 1)->index < batch_slot(from, 0)->index) {
        batch_move(to, from, count);
        return;
    }
    /* Open a gap at the front and merge into it: only the entries that sort earlier move. */
    reserve(to, count);
    to->first = (to->first - count) & (to->capacity - 1);
    for (uint64_t taken = 0, old = count, out = 0; taken < count; out++) {
        entry *next = batch_slot(from, taken);
        if (old < count + had && batch_slot(to, old)->index < next->index) {
            *batch_slot(to, out) = *batch_slot(to, old++);
        } else {
            *batch_slot(to, out) = *next;
            count_in(to, next);
            taken++;
        }
    }
    batch_forget(from, count);
}

void batch_merge_later(batch *to, batch *from) {
    if (to->holes) batch_squeeze(to);
    uint64_t unmerged = to->unmerged + from->count;
    batch_move(to, from, UINT64_MAX);
    to->unmerged = unmerged;
}

uint64_t batch_count_within(batch *b, uint64_t count_max, uint64_t size) {
    uint64_t count = 0, sum = 0;
    for (count_max = clamp(b, count_max); count < count_max && sum < size && batch_slot(b, count)->message; count++)
        sum += batch_slot(b, count)->size;
    return count;
}

uint64_t batch_count_rising(batch *b, uint64_t count_max, uint64_t end) {
    uint64_t count = 0, next = 0;
    for (count_max = clamp(b, count_max); count < count_max; count++) {
        if (batch_slot(b, count)->index < next || batch_slot(b, count)->index >= end) break;
        next = batch_slot(b, count)->index + 1;
    }
    return count;
}

uint64_t batch_count_covering(batch *b, uint64_t body_size) {
    uint64_t count = 0, sum = 0;
    for (uint64_t total = clamp(b, UINT64_MAX); count < total && sum < body_size; count++)
        sum += batch_slot(b, count)->body_size;
    return count;
}

static uint64_t deadline(const entry *e, uint64_t ttl_ms) {
    uint64_t at;
    if (e->message) ttl_ms = least(ttl_ms, e->message->head.expiration_ms);
    return __builtin_add_overflow(e->enqueued_ms, ttl_ms, &at) ? UINT64_MAX : at;
}

uint64_t batch_count_by_expiry(batch *b, uint64_t count_max, uint64_t now_ms, uint64_t ttl_ms, bool expired) {
    uint64_t count = 0;
    for (count_max = clamp(b, count_max); count < count_max; count++) {
        const entry *e = batch_slot(b, count);
        if (!e->message || (deadline(e, ttl_ms) < now_ms) != expired) break;
    }
    return count;
}

uint64_t batch_first_deadline(batch *b, uint64_t ttl_ms) {
    entry *e = batch_at(b, 0);
    return e ? deadline(e, ttl_ms) : UINT64_MAX;
}

batch_totals batch_measure(batch *b, unsigned flag) {
    batch found = {0};
    EACH(e, b) if (e->flags & flag) count_in(&found, e);
    return (batch_totals){found.count, found.size, found.body_size};
}

uint64_t batch_ranges(batch *b, unsigned flag, uint64_t *pairs) {
    uint64_t count = 0;
    EACH(e, b) {
        if (!(e->flags & flag)) continue;
        if (!count || pairs[2 * count - 1] != e->index) pairs[2 * count++] = e->index;
        pairs[2 * count - 1] = e->index + 1;
    }
    return count;
}

void batch_returns(batch *b, uint64_t position, uint64_t count, uint64_t *pairs) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < count; i++) {
        pairs[2 * i] = batch_slot(b, position + i)->index;
        pairs[2 * i + 1] = batch_slot(b, position + i)->returns;
    }
}

batch_totals batch_measure_resident(const batch *b) {
    batch found = {0};
    for (uint64_t i = 0; i < used(b); i++)
        if (batch_slot(b, i)->message) count_in(&found, batch_slot(b, i));
    return (batch_totals){found.count, found.size, found.body_size};
}

void batch_strip(batch *b) {
    EACH(e, b) {
        if (!(e->flags & (ENTRY_IN_PERSISTENT | ENTRY_IN_TRANSIENT))) continue;
        message_release(e->message);
        e->message = NULL;
    }
}

uint64_t batch_fill(batch *b, batch *loaded, unsigned store_flag, uint64_t first, uint64_t end) {
    uint64_t before = clamp(b, UINT64_MAX);
    for (uint64_t i = batch_count_below(b, first); i < before && batch_slot(b, i)->index < end; i++) {
        entry *e = batch_slot(b, i);
        if (e->message || !(e->flags & store_flag)) continue;
        entry *found = batch_at(loaded, batch_count_below(loaded, e->index));
        if (found && found->index == e->index) e->message = message_share(found->message);
        else extract(NULL, b, e);
    }
    batch_squeeze(b);
    return before - b->count;
}
