#include "composing.h"

#include "properties.h"

#define FLAGS_KEPT (MESSAGE_MANDATORY | MESSAGE_DEAD_LETTER | MESSAGE_REKEYED)
#define HAS_HEADERS 0x20 /* In the first byte of the property flags. */

static message *compose(const char *route, size_t route_size, const char *properties, size_t properties_size,
                        const void *body, size_t body_size, unsigned flags) {
    if (route_size > UINT16_MAX || properties_size > UINT32_MAX || body_size > UINT32_MAX) return NULL;
    message_head head = {.id = message_fresh_id(), .body_size = (uint32_t)body_size,
                         .route_size = (uint16_t)route_size, .flags = (uint16_t)flags};
    if (properties_inspect((const uint8_t *)properties, properties_size, &head) != PROPERTIES_OK) return NULL;
    message *m = message_new(&head);
    if (m) store_bytes(store_bytes(store_bytes(m->bytes, route, route_size), properties, properties_size), body, body_size);
    return m;
}

bool batch_add(batch *b, const char *route, size_t route_size, const char *properties, size_t properties_size,
               const char *body, size_t body_size, unsigned flags) {
    message *m = compose(route, route_size, properties, properties_size, body, body_size, flags);
    if (!m) return false;
    entry e = {0};
    entry_attach(&e, m);
    batch_push(b, &e);
    return true;
}

bool batch_rewrite(batch *b, uint64_t position, const char *route, size_t route_size, const char *properties,
                   size_t properties_size, unsigned flags) {
    entry *e = batch_at(b, position);
    if (!e || !e->message) return false;
    message *m = compose(route, route_size, properties, properties_size, message_body(e->message), e->body_size,
                         flags | (e->message->head.flags & FLAGS_KEPT));
    if (m) batch_replace(b, e, m);
    return m;
}

/* A copy in which [first, end) of the properties has become a gap of `size`, or NULL if that is too large. */
static message *with_gap(message *old, size_t first, size_t end, size_t size) {
    message_head head = old->head;
    head.id = message_fresh_id();
    head.properties_size = (uint32_t)(head.properties_size - (end - first) + size);
    message *m = message_new(&head);
    if (!m) return NULL;
    size_t before = head.route_size + first, behind = head.route_size + end;
    store_bytes(store_bytes(m->bytes, old->bytes, before) + size, old->bytes + behind, message_size(&old->head) - behind);
    return m;
}

void batch_address_replies(batch *b, uint64_t count, const char *address, uint8_t address_size,
                           size_t properties_max) {
    entry *e;
    for (uint64_t i = 0; i < count && (e = batch_at(b, i)); i++) {
        message *old = e->message;
        if (!old || !(old->head.flags & MESSAGE_DIRECT_REPLY)) continue;
        size_t at = properties_reply_to_at(message_properties(old), old->head.properties_size);
        size_t old_size = message_properties(old)[at];
        if (!at || old->head.properties_size - old_size + address_size > properties_max) continue;
        message *m = with_gap(old, at + 1, at + 1 + old_size, address_size);
        if (!m) continue;
        m->head.flags &= (uint16_t)~MESSAGE_DIRECT_REPLY;
        message_properties(m)[at] = address_size;
        store_bytes(message_properties(m) + at + 1, address, address_size);
        batch_replace(b, e, m);
    }
}

/* A table may repeat a name, so the copy is made in one pass over its fields, once they are measured. */
static message *without_blind_keys(message *old) {
    uint8_t *properties = message_properties(old);
    const cursor table = properties_find(properties, old->head.properties_size, PROPERTY_HEADERS);
    if (!table.at) return message_share(old);
    cursor name, value;
    size_t first = (size_t)(table.at - properties), kept = 0;
    for (cursor fields = table; cut_short(&fields, &name) && cut_value(&fields, &value);)
        if (!spells(name, "BCC")) kept += (size_t)(value.end - name.at) + 1;
    message *m = or_die(with_gap(old, first, (size_t)(table.end - properties), kept));
    uint8_t *at = store32(message_properties(m) + first - 4, (uint32_t)kept);
    m->head.flags &= (uint16_t)~(MESSAGE_BLIND_KEYS | MESSAGE_MORE_KEYS);
    for (cursor fields = table; cut_short(&fields, &name) && cut_value(&fields, &value);) {
        if (spells(name, "CC")) m->head.flags |= MESSAGE_MORE_KEYS;
        if (!spells(name, "BCC")) at = store_bytes(at, name.at - 1, (size_t)(value.end - name.at) + 1);
    }
    return m;
}

uint64_t batch_remove_blind_keys(batch *b) {
    uint64_t largest = 0;
    entry *e;
    for (uint64_t i = 0; (e = batch_at(b, i)); i++) {
        if (!e->message) continue;
        if (e->message->head.flags & MESSAGE_BLIND_KEYS) batch_replace(b, e, without_blind_keys(e->message));
        largest = most(largest, e->message->head.properties_size);
    }
    return largest;
}

void batch_note_returns(batch *b, const char *header) {
    size_t name_size = strlen(header), field_size = 1 + name_size + 1 + sizeof(uint64_t);
    entry *e;
    for (uint64_t i = 0; (e = batch_at(b, i)); i++) {
        message *old = e->message;
        if (!old || !e->returns) continue;
        header_place place = properties_find_header(message_properties(old), old->head.properties_size, header);
        size_t length_size = place.has_table ? 0 : 4;
        size_t others = place.has_table ? load32(message_properties(old) + place.table) - (place.end - place.field) : 0;
        message *m = with_gap(old, place.field, place.end, length_size + field_size);
        if (!m) continue;
        uint8_t *properties = message_properties(m), *at = properties + place.field + length_size;
        properties[0] |= HAS_HEADERS;
        store32(properties + place.table, (uint32_t)(others + field_size));
        *at++ = (uint8_t)name_size;
        at = store_bytes(at, header, name_size);
        *at++ = 'l';
        store64(at, e->returns);
        batch_replace(b, e, m);
    }
}
