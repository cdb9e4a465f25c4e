#include "relaying.h"

#include "composing.h"
#include "properties.h"

static cursor span(const void *bytes, size_t size) { return (cursor){bytes, (const uint8_t *)bytes + size}; }
static size_t length(cursor part) { return (size_t)(part.end - part.at); }

static message *message_at(batch *b, uint64_t position) {
    entry *e = batch_at(b, position);
    return e ? e->message : NULL;
}

static cursor property(message *m, int which) {
    return properties_find(message_properties(m), m->head.properties_size, which);
}

/* Takes the next whole field off `table`, and says whether it is named. */
static bool cut_field(cursor *table, cursor names, cursor *field, bool *is_named) {
    cursor name, value, one;
    field->at = table->at;
    if (!table->at || !cut_short(table, &name) || !cut_value(table, &value)) return false;
    field->end = table->at;
    *is_named = false;
    while (!*is_named && cut_short(&names, &one))
        *is_named = length(one) == length(name) && !memcmp(one.at, name.at, length(name));
    return true;
}

/* Bytes are either written to it, or compared with what it has. `size` counts on past the capacity. */
typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
    bool compares, differs;
} sink;

static void put(sink *to, const void *bytes, size_t size) {
    if (to->size + size > to->capacity) to->differs = true;
    else if (to->compares) to->differs |= memcmp(to->bytes + to->size, bytes, size) != 0;
    else store_bytes(to->bytes + to->size, bytes, size);
    to->size += size;
}

static void abridge(sink *to, message *m, cursor names) {
    const cursor table = property(m, PROPERTY_HEADERS), expiration = property(m, PROPERTY_EXPIRATION);
    cursor field;
    bool is_named;
    uint8_t number[6];
    size_t size = 0;
    for (cursor rest = table; cut_field(&rest, names, &field, &is_named);) size += is_named ? length(field) : 0;
    store16(number, m->head.flags);
    put(to, number, 2);
    put(to, m->bytes, m->head.route_size);
    unsigned present = 1u << PROPERTY_HEADERS | (expiration.at ? 1u << PROPERTY_EXPIRATION : 0);
    store32(store16(number, (uint16_t)present), (uint32_t)size);
    put(to, number, 6);
    for (cursor rest = table; size && cut_field(&rest, names, &field, &is_named);)
        if (is_named) put(to, field.at, length(field));
    if (expiration.at) put(to, expiration.at - 1, length(expiration) + 1);
}

likeness batch_abridge(batch *b, uint64_t position, uint64_t count_max, const char *names, size_t names_size,
                       uint8_t *out, size_t capacity) {
    message *m = message_at(b, position);
    sink first = {.bytes = out, .capacity = capacity};
    if (m) abridge(&first, m, span(names, names_size));
    likeness found = {m && !first.differs, first.size};
    while (found.count && found.count < count_max && (m = message_at(b, position + found.count))) {
        sink next = {.bytes = out, .capacity = first.size, .compares = true};
        abridge(&next, m, span(names, names_size));
        if (next.differs || next.size != first.size) break;
        found.count++;
    }
    return found;
}

/* Room for one property list at a time. */
typedef struct {
    uint8_t *bytes;
    size_t capacity;
} scratch;

static bool splice(batch *b, uint64_t position, cursor route, cursor names, cursor fields, bool keeps_expiration,
                   unsigned flags, scratch *room) {
    message *m = message_at(b, position);
    if (!m) return false;
    const cursor old = span(message_properties(m), m->head.properties_size), table = property(m, PROPERTY_HEADERS);
    const cursor expiration = keeps_expiration ? (cursor){0} : property(m, PROPERTY_EXPIRATION);
    const uint8_t *first = table.at ? table.at - 4 : old.at + properties_find_header(old.at, length(old), "").table;
    size_t size_max = length(old) + 4 + length(fields);
    if (size_max > room->capacity) *room = (scratch){or_die(realloc(room->bytes, size_max)), size_max};

    uint8_t *headers = store_bytes(room->bytes, old.at, (size_t)(first - old.at)) + 4, *at = headers;
    cursor field, behind = {table.at ? table.end : first, old.end};
    bool is_named;
    for (cursor rest = table; cut_field(&rest, names, &field, &is_named);)
        if (!is_named) at = store_bytes(at, field.at, length(field));
    at = store_bytes(at, fields.at, length(fields));
    store32(headers - 4, (uint32_t)(at - headers));
    unsigned present = load16(old.at) | 1u << PROPERTY_HEADERS;
    if (expiration.at) {
        at = store_bytes(at, behind.at, (size_t)(expiration.at - 1 - behind.at));
        behind.at = expiration.end;
        present &= ~(1u << PROPERTY_EXPIRATION);
    }
    at = store_bytes(at, behind.at, length(behind));
    store16(room->bytes, (uint16_t)present);
    if (!length(route)) route = span(m->bytes, m->head.route_size);
    return batch_rewrite(b, position, (const char *)route.at, length(route), (const char *)room->bytes,
                         (size_t)(at - room->bytes), flags);
}

bool batch_splice(batch *b, uint64_t position, uint64_t count, const char *route, size_t route_size,
                  const char *names, size_t names_size, const char *fields, size_t fields_size,
                  bool keeps_expiration, unsigned flags) {
    scratch room = {0};
    uint64_t done = 0;
    while (done < count && splice(b, position + done, span(route, route_size), span(names, names_size),
                                  span(fields, fields_size), keeps_expiration, flags, &room))
        done++;
    free(room.bytes);
    return done == count;
}

static int64_t header_integer(message *m, const char *name) {
    header_place place = properties_find_header(message_properties(m), m->head.properties_size, name);
    if (place.value == place.end) return INT64_MIN;
    const uint8_t *value = message_properties(m) + place.value;
    switch (*value++) {
    case 'b': return (int8_t)*value;
    case 'B': return *value;
    case 's': return (int16_t)load16(value);
    case 'u': return load16(value);
    case 'I': return (int32_t)load32(value);
    case 'i': return load32(value);
    case 'l': case 'L': return (int64_t)load64(value);
    default: return INT64_MIN;
    }
}

void batch_header_integers(batch *b, uint64_t position, uint64_t count, const char *name, int64_t *out) {
    for (uint64_t i = 0; i < count; i++) {
        message *m = message_at(b, position + i);
        out[i] = m ? header_integer(m, name) : INT64_MIN;
    }
}

bool batch_set_header_integers(batch *b, uint64_t position, uint64_t count, const char *name, const int64_t *values) {
    uint8_t field[1 + UINT8_MAX + 1 + sizeof *values];
    size_t name_size = least(strlen(name), UINT8_MAX);
    field[0] = (uint8_t)name_size;
    uint8_t *value = store_bytes(store_bytes(field + 1, name, name_size), "l", 1);
    scratch room = {0};
    uint64_t done = 0;
    for (; done < count; done++) {
        const cursor whole = {field, store64(value, (uint64_t)values[done])};
        if (!splice(b, position + done, (cursor){0}, span(field, 1 + name_size), whole, true, 0, &room)) break;
    }
    free(room.bytes);
    return done == count;
}

void batch_columns(batch *b, uint64_t *out) {
    entry *e;
    for (uint64_t i = 0; (e = batch_at(b, i)); i++) {
        *out++ = e->index;
        *out++ = e->enqueued_ms;
        *out++ = e->size;
        *out++ = e->flags;
    }
}

void batch_pick(batch *to, batch *from, const uint64_t *indexes, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        uint64_t position = batch_count_below(from, indexes[i]);
        entry *e = batch_at(from, position);
        if (e && e->index == indexes[i]) batch_copy(to, from, position, 1);
    }
}
