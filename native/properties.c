#include "properties.h"

/* A table's fields are named; an array's are not. */
static properties_verdict check_fields(cursor fields, bool named, int depth, table_summary *found) {
    if (depth > TABLE_DEPTH_MAX) return PROPERTIES_TOO_DEEP;
    for (cursor part; fields.at < fields.end;) {
        if (named && !cut_short(&fields, &part)) return PROPERTIES_MALFORMED;
        if (named && depth == 1 && spells(part, "CC")) found->key_flags |= MESSAGE_MORE_KEYS;
        if (named && depth == 1 && spells(part, "BCC")) found->key_flags |= MESSAGE_MORE_KEYS | MESSAGE_BLIND_KEYS;
        found->values++;
        if (!cut(&fields, 1, &part)) return PROPERTIES_MALFORMED;
        uint8_t type = *part.at;
        if (type == 'S' || type == 'x') {
            if (!cut_long(&fields, &part)) return PROPERTIES_MALFORMED;
        } else if (type == 'F' || type == 'A') {
            if (!cut_long(&fields, &part)) return PROPERTIES_MALFORMED;
            properties_verdict inner = check_fields(part, type == 'F', depth + 1, found);
            if (inner != PROPERTIES_OK) return inner;
        } else if (fixed_width(type) < 0 || !cut(&fields, (size_t)fixed_width(type), &part)) {
            return PROPERTIES_MALFORMED;
        }
    }
    return PROPERTIES_OK;
}

table_summary table_inspect(const char *table, size_t size) {
    table_summary found = {0};
    found.verdict = check_fields((cursor){(const uint8_t *)table, (const uint8_t *)table + size}, true, 1, &found);
    return found;
}

static void note_expiration(cursor text, message_head *head) {
    uint64_t value = 0;
    if (text.at < text.end && *text.at == '+') text.at++;
    bool plain = text.at < text.end;
    for (; plain && text.at < text.end; text.at++) {
        plain = *text.at >= '0' && *text.at <= '9' && value < UINT64_MAX / 100;
        value = value * 10 + (uint64_t)(*text.at - '0');
    }
    head->flags |= plain ? MESSAGE_EXPIRES : MESSAGE_ODD_EXPIRATION;
    if (plain) head->expiration_ms = value;
}

static bool cut_property(cursor *from, int property, cursor *value) {
    if (property == PROPERTY_HEADERS) return cut_long(from, value);
    if (property == PROPERTY_DELIVERY_MODE || property == PROPERTY_PRIORITY) return cut(from, 1, value);
    return property == PROPERTY_TIMESTAMP ? cut(from, 8, value) : cut_short(from, value);
}

cursor properties_find(const uint8_t *properties, size_t size, int wanted) {
    cursor rest = {properties, properties + size}, value, none = {0};
    if (!cut(&rest, 2, &value) || !(load16(properties) >> wanted & 1)) return none;
    for (int property = 15; property >= wanted; property--)
        if (load16(properties) >> property & 1 && !cut_property(&rest, property, &value)) return none;
    return value;
}

size_t properties_offset(const uint8_t *properties, size_t size, int wanted) {
    cursor rest = {properties + 2, properties + size}, value;
    for (int property = 15; property > wanted; property--)
        if (load16(properties) >> property & 1) cut_property(&rest, property, &value);
    return (size_t)(rest.at - properties);
}

size_t properties_reply_to_at(const uint8_t *properties, size_t size) {
    cursor value = properties_find(properties, size, PROPERTY_REPLY_TO);
    return value.at ? (size_t)(value.at - 1 - properties) : 0;
}

header_place properties_find_header(const uint8_t *properties, size_t size, const char *name) {
    cursor rest = {properties, properties + size}, fields, part;
    unsigned present = cut(&rest, 2, &part) ? load16(properties) : 0;
    for (int property = 15; property > PROPERTY_HEADERS; property--)
        if (present >> property & 1) cut_short(&rest, &part);
    size_t table = (size_t)(rest.at - properties);
    if (!(present >> PROPERTY_HEADERS & 1) || !cut_long(&rest, &fields))
        return (header_place){false, table, table, table, table};
    for (size_t field = table + 4; cut_short(&fields, &part); field = (size_t)(fields.at - properties)) {
        size_t value = (size_t)(fields.at - properties);
        bool is_wanted = spells(part, name);
        if (!cut_value(&fields, &part)) break;
        if (is_wanted) return (header_place){true, table, field, value, (size_t)(fields.at - properties)};
    }
    size_t end = (size_t)(rest.at - properties);
    return (header_place){true, table, end, end, end};
}

properties_verdict properties_inspect(const uint8_t *properties, size_t size, message_head *head) {
    cursor rest = {properties, properties + size}, value;
    head->expiration_ms = UINT64_MAX;
    head->properties_size = (uint32_t)size;
    if (!cut(&rest, 2, &value)) return PROPERTIES_MALFORMED;
    unsigned present = load16(value.at);
    if (present & ((1u << PROPERTY_LAST) - 1)) return PROPERTIES_MALFORMED;
    while (present) {
        int property = 31 - __builtin_clz(present);
        present ^= 1u << property;
        if (!cut_property(&rest, property, &value)) return PROPERTIES_MALFORMED;
        if (property == PROPERTY_HEADERS) {
            table_summary headers = table_inspect((const char *)value.at, (size_t)(value.end - value.at));
            if (headers.verdict != PROPERTIES_OK) return headers.verdict;
            head->flags |= (uint16_t)headers.key_flags;
        } else if (property == PROPERTY_DELIVERY_MODE) {
            if (*value.at == 2) head->flags |= MESSAGE_PERSISTENT;
        } else if (property == PROPERTY_PRIORITY) {
            head->flags |= MESSAGE_HAS_PRIORITY;
            head->priority = *value.at;
        } else if (property == PROPERTY_REPLY_TO) {
            if (spells(value, "amq.rabbitmq.reply-to")) head->flags |= MESSAGE_DIRECT_REPLY;
        } else if (property == PROPERTY_EXPIRATION) {
            note_expiration(value, head);
        } else if (property == PROPERTY_USER_ID) {
            head->flags |= MESSAGE_USER_ID;
        }
    }
    return rest.at == rest.end ? PROPERTIES_OK : PROPERTIES_MALFORMED;
}
