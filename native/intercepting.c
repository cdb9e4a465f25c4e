#include "intercepting.h"

#include "properties.h"

static cursor fields_of(const char *fields, size_t size) {
    return (cursor){(const uint8_t *)fields, (const uint8_t *)fields + size};
}

static bool has_name(cursor fields, cursor wanted) {
    for (cursor name, value; cut_short(&fields, &name) && cut_value(&fields, &value);)
        if (name.at[-1] == wanted.at[-1] && !memcmp(name.at, wanted.at, name.at[-1])) return true;
    return false;
}

/* Adds to `size` the fields whose names `others` lacks, and copies them there unless `to` is NULL. */
static size_t add_missing(uint8_t *to, size_t size, cursor fields, cursor others) {
    for (cursor name, value; cut_short(&fields, &name) && cut_value(&fields, &value);) {
        if (has_name(others, name)) continue;
        size_t field_size = (size_t)(value.end - name.at) + 1;
        if (to) memcpy(to + size, name.at - 1, field_size);
        size += field_size;
    }
    return size;
}

static size_t merge_headers(uint8_t *to, cursor own, const interception *what) {
    cursor forced = fields_of(what->forced, what->forced_size);
    size_t size = add_missing(to, 0, fields_of(what->defaults, what->defaults_size), own);
    size = add_missing(to, size, forced, (cursor){0});
    return add_missing(to, size, own, forced);
}

static message *intercepted(message *old, const interception *what) {
    const uint8_t *from = message_properties(old);
    size_t size = old->head.properties_size;
    size_t table = properties_offset(from, size, PROPERTY_HEADERS);
    size_t table_end = properties_offset(from, size, PROPERTY_HEADERS - 1);
    size_t time = properties_offset(from, size, PROPERTY_TIMESTAMP);
    size_t time_end = properties_offset(from, size, PROPERTY_TIMESTAMP - 1);
    bool sets_time = what->has_timestamp && (what->forces_timestamp || time == time_end);
    if (!sets_time) time_end = time;
    cursor own = properties_find(from, size, PROPERTY_HEADERS);
    size_t table_size = merge_headers(NULL, own, what);

    message_head head = old->head;
    head.id = message_fresh_id();
    head.properties_size = (uint32_t)(table + 4 + table_size + time - table_end + (sets_time ? 8 : 0) + size - time_end);
    message *m = message_new(&head);
    if (!m) return NULL;
    uint8_t *at = store32(store_bytes(m->bytes, old->bytes, head.route_size + table), (uint32_t)table_size);
    at = store_bytes(at + merge_headers(at, own, what), from + table_end, time - table_end);
    if (sets_time) at = store64(at, what->timestamp);
    store_bytes(at, from + time_end, size - time_end + head.body_size);
    store16(message_properties(m), (uint16_t)(load16(from) | 1 << PROPERTY_HEADERS | sets_time << PROPERTY_TIMESTAMP));
    return m;
}

bool batch_intercept(batch *b, uint64_t count, const interception *what) {
    entry *e;
    for (uint64_t i = 0; i < count && (e = batch_at(b, i)); i++) {
        message *m = e->message ? intercepted(e->message, what) : NULL;
        if (!m) return false;
        batch_replace(b, e, m);
    }
    return true;
}
