#include "route_signature.h"

#include "properties.h"

/* Each part begins with one of these, so no two lists of parts have the same bytes. */
enum {
    MARK_UNNAMED, MARK_VERSION, MARK_TEXT, MARK_KEY_END, MARK_HEADER, MARK_ABOVE_ZERO, MARK_MORE_KEYS, MARK_USER_ID
};

static inline size_t size_of(cursor text) { return (size_t)(text.end - text.at); }

static inline void put(signature *s, const void *data, size_t size) {
    if (s->size + size <= SIGNATURE_MAX) store_bytes(s->bytes + s->size, data, size);
    s->size += size;
}

static inline void put_mark(signature *s, uint8_t mark) { put(s, &mark, 1); }

static inline void put_text(signature *s, cursor text) {
    put_mark(s, MARK_TEXT);
    put(s, &(uint16_t){(uint16_t)size_of(text)}, 2);
    put(s, text.at, size_of(text));
}

static inline bool put_version(signature *s, uint64_t version) {
    if (!version) return false;
    put_mark(s, MARK_VERSION);
    put(s, &version, sizeof version);
    return true;
}

/* Returns whether any of them names it. */
static inline bool put_versions(signature *s, const route_readers *readers, uint32_t kind, uint64_t hash) {
    bool is_named = false;
    for (uint32_t i = 0; i < readers->count; i++)
        is_named |= put_version(s, route_names_version(readers->names[i], kind, hash));
    return is_named;
}

static inline void put_if(signature *s, bool is_named, cursor text) {
    if (is_named) put_text(s, text);
    else put_mark(s, MARK_UNNAMED);
}

static void put_words(signature *s, const route_readers *readers, cursor key) {
    for (uint32_t position = 0; s->size <= SIGNATURE_MAX; position++) {
        const uint8_t *dot = memchr(key.at, '.', size_of(key));
        cursor word = {key.at, dot ? dot : key.end};
        uint64_t hash = route_hash(word.at, size_of(word));
        bool is_named = put_versions(s, readers, position, hash);
        for (uint32_t i = 0; i < readers->count; i++)
            if (readers->names[i]->anywhere)
                is_named |= put_version(s, route_names_version(readers->names[i], NAME_WORD_ANYWHERE, hash));
        put_if(s, is_named, word);
        if (!dot) return;
        key.at = dot + 1;
    }
}

static void put_key(signature *s, const route_reading *reading, bool whole, cursor key) {
    if (reading->keys.count) whole |= put_versions(s, &reading->keys, NAME_KEY, route_hash(key.at, size_of(key)));
    put_if(s, whole, key);
    if (reading->words.count && key.at < key.end) put_words(s, &reading->words, key);
    put_mark(s, MARK_KEY_END);
}

static void put_more_keys(signature *s, const route_reading *reading, bool whole, uint8_t type, cursor items) {
    put_mark(s, MARK_MORE_KEYS);
    put(s, &type, 1);
    for (cursor item; type == 'A' && items.at < items.end && s->size <= SIGNATURE_MAX;) {
        bool is_string = *items.at == 'S';
        if (!cut_value(&items, &item)) return;
        if (is_string) put_key(s, reading, whole, item);
    }
}

static bool is_above_zero(uint8_t type, cursor number) {
    if (memchr("bsIlL", type, 5) && *number.at & 0x80) return false;
    while (number.at < number.end)
        if (*number.at++) return true;
    return false;
}

static void put_header(signature *s, const route_readers *readers, cursor name, cursor value) {
    cursor field = {name.at - 1, value.end};
    uint8_t type = *name.end;
    uint64_t hash = route_hash(name.at, size_of(name));
    if (!put_versions(s, readers, NAME_HEADER, hash)) return;
    put_mark(s, MARK_HEADER);
    bool is_string = type == 'S' || type == 'x', is_whole = !is_string && memchr("bBsuIilL", type, 8);
    bool counts = !is_string && !is_whole;
    if (put_versions(s, readers, NAME_SIGN_HEADER, hash)) {
        put_mark(s, is_whole && is_above_zero(type, value) ? MARK_ABOVE_ZERO : MARK_UNNAMED);
        counts |= is_string;
    }
    counts |= put_versions(s, readers, NAME_FIELD, route_hash(field.at, size_of(field)));
    put_text(s, counts ? field : (cursor){field.at, name.end});
}

static void put_properties(signature *s, const route_reading *reading, bool whole_key, message *m) {
    const message_head *head = &m->head;
    if (head->flags & MESSAGE_USER_ID) {
        put_mark(s, MARK_USER_ID);
        put_text(s, properties_find(message_properties(m), head->properties_size, PROPERTY_USER_ID));
    }
    bool has_more_keys = (head->flags & (MESSAGE_MORE_KEYS | MESSAGE_REKEYED)) == MESSAGE_MORE_KEYS;
    if (!has_more_keys && !reading->headers.count) return;
    cursor fields = properties_find(message_properties(m), head->properties_size, PROPERTY_HEADERS), name, value;
    while (s->size <= SIGNATURE_MAX && cut_short(&fields, &name) && cut_value(&fields, &value)) {
        if (reading->headers.count) put_header(s, &reading->headers, name, value);
        if (has_more_keys && (spells(name, "CC") || spells(name, "BCC"))) {
            put_text(s, name);
            put_more_keys(s, reading, whole_key, *name.end, value);
        }
    }
}

bool route_sign(signature *s, const route_reading *reading, uint64_t scope, bool key_is_checked, message *m) {
    bool whole_key = reading->whole_key || key_is_checked;
    uint64_t start[] = {reading->id, key_is_checked || m->head.flags & MESSAGE_USER_ID ? scope : 0};
    s->size = 0;
    put(s, start, sizeof start);
    put_key(s, reading, whole_key, (cursor){m->bytes + m->bytes[0] + 2, message_properties(m)});
    if (route_signs_properties(reading, m)) put_properties(s, reading, whole_key, m);
    return s->size <= SIGNATURE_MAX;
}
