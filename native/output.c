#include "output.h"

#define HINT_MAX (512u << 10)

void output_grow(output *out, size_t size) {
    size_t waiting = out->end - out->start;
    if (out->start >= waiting && waiting + size <= out->capacity) {
        memmove(out->buffer, out->buffer + out->start, waiting);
    } else {
        out->capacity = most(2 * (waiting + size), most(out->capacity_hint, 512));
        uint8_t *larger = or_die(malloc(out->capacity));
        if (waiting) memcpy(larger, out->buffer + out->start, waiting);
        free(out->buffer);
        out->buffer = larger;
    }
    out->start = 0;
    out->end = waiting;
}

static output_splice *claim_splice(output *out) {
    if (out->splices_end == out->splices_capacity) {
        size_t waiting = out->splices_end - out->splices_start;
        if (waiting) memmove(out->splices, out->splices + out->splices_start, waiting * sizeof(output_splice));
        out->splices_capacity = most(16, 2 * waiting);
        out->splices = or_die(realloc(out->splices, out->splices_capacity * sizeof(output_splice)));
        out->splices_start = 0;
        out->splices_end = waiting;
    }
    return &out->splices[out->splices_end++];
}

void output_add(output *out, const void *data, size_t size, message *owner) {
    if (owner && size >= SPLICE_MIN) {
        uint64_t position = out->start_position + (out->end - out->start);
        *claim_splice(out) = (output_splice){position, message_share(owner), data, size};
        out->size += size;
    } else if (size) {
        memcpy(output_claim(out, size), data, size);
    }
}

int output_peek(const output *out, struct iovec *pieces, int count_max) {
    int count = 0;
    size_t at = out->start;
    for (size_t next = out->splices_start; count < count_max; next++) {
        const output_splice *splice = next < out->splices_end ? &out->splices[next] : NULL;
        size_t until = splice ? out->start + (splice->position - out->start_position) : out->end;
        if (until > at) pieces[count++] = (struct iovec){out->buffer + at, until - at};
        if (!splice || count == count_max) break;
        pieces[count++] = (struct iovec){(void *)splice->at, splice->size};
        at = until;
    }
    return count;
}

void output_consume(output *out, uint64_t size) {
    size = least(size, out->size);
    out->size -= size;
    while (size) {
        output_splice *splice = out->splices_start < out->splices_end ? &out->splices[out->splices_start] : NULL;
        size_t copied = least(size, splice ? splice->position - out->start_position : size);
        out->start += copied;
        out->start_position += copied;
        size -= copied;
        if (!size) break;
        size_t spliced = least(size, splice->size);
        splice->at += spliced;
        splice->size -= spliced;
        size -= spliced;
        if (!splice->size) message_release(out->splices[out->splices_start++].owner);
    }
    if (out->size) return;
    free(out->buffer);
    free(out->splices);
    *out = (output){.capacity_hint = least(2 * out->end, HINT_MAX)};
}
