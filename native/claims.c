#include "claims.h"

void claims_note(batch *held, batch *delivered, uint64_t first_tag) {
    batch_squeeze(delivered);
    for (uint64_t i = 0; i < delivered->count; i++) {
        const entry *e = batch_slot(delivered, i);
        batch_push(held, &(entry){.index = e->index, .tag = first_tag + i, .returns = e->returns});
    }
}

void claims_pack(batch *b, uint64_t position, uint64_t count, unsigned more_returns, bool reverse,
                 claim *packed) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < count; i++) {
        const entry *e = batch_slot(b, position + i);
        packed[reverse ? count - 1 - i : i] = (claim){e->tag, e->index, (uint64_t)e->returns + more_returns};
    }
}

void claims_unpack(batch *held, const char *packed, size_t size) {
    for (size_t at = 0; at + sizeof(claim) <= size; at += sizeof(claim)) {
        claim c;
        memcpy(&c, packed + at, sizeof c);
        batch_push(held, &(entry){.index = c.index, .tag = c.tag, .returns = (uint16_t)c.returns});
    }
}

uint64_t claims_take(batch *to, batch **lanes, uint64_t lane_count, unsigned lane_shift, const char *packed,
                     size_t size) {
    uint64_t missing = 0;
    for (size_t at = 0; at + sizeof(claim) <= size; at += sizeof(claim)) {
        claim c;
        memcpy(&c, packed + at, sizeof c);
        uint64_t lane = c.index >> lane_shift;
        if (lane >= lane_count || !lanes[lane] || !batch_take_indexes(to, lanes[lane], c.index, c.index + 1)) {
            missing++;
            continue;
        }
        entry *e = batch_slot(to, to->count + to->holes - 1);
        e->tag = c.tag;
        e->returns = (uint16_t)least(most(e->returns, c.returns), UINT16_MAX);
    }
    return missing;
}

void claims_ends(batch *b, uint64_t *ends, uint64_t lane_count, unsigned lane_shift) {
    batch_squeeze(b);
    for (uint64_t i = 0; i < b->count; i++) {
        uint64_t index = batch_slot(b, i)->index, lane = index >> lane_shift;
        if (lane < lane_count) ends[lane] = most(ends[lane], index + 1);
    }
}
