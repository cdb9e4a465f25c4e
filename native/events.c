#include "events.h"

#define PAYLOADS_KEPT (1u << 20)

event *events_add(events *list, uint64_t kind, uint64_t source) {
    if (list->count == list->capacity) {
        list->capacity = most(256, list->capacity * 2);
        list->items = or_die(realloc(list->items, list->capacity * sizeof(event)));
    }
    event *added = &list->items[list->count++];
    *added = (event){.kind = kind, .source = source, .payload_at = list->payloads_size};
    return added;
}

void events_attach(events *list, const void *payload, size_t size) {
    if (!size) return;
    if (list->payloads_size + size > list->payloads_capacity) {
        list->payloads_capacity = most(4096, 2 * (list->payloads_size + size));
        list->payloads = or_die(realloc(list->payloads, list->payloads_capacity));
    }
    memcpy(list->payloads + list->payloads_size, payload, size);
    list->payloads_size += size;
    list->items[list->count - 1].payload_size += size;
}

void events_clear(events *list) {
    if (list->payloads_capacity > PAYLOADS_KEPT && list->payloads_size < PAYLOADS_KEPT / 8) events_free(list);
    list->count = list->payloads_size = 0;
}

void events_free(events *list) {
    free(list->items);
    free(list->payloads);
    *list = (events){0};
}
