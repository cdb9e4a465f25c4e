/* Signatures of any property list, and the two tables under any order of changes. */
#include "routes.h"

#include "composing.h"
#include "input.h"
#include "properties.h"

enum { NAMES = 64 };

/* The table says what a plain array says. */
static void change_names(input *in, route_names *names) {
    uint32_t uses[NAMES] = {0};
    for (uint64_t steps = take_number(in, 1); steps--;) {
        uint64_t step = take_number(in, 1), which = step % NAMES;
        const char text = (char)which;
        if (step < 2 * NAMES || !uses[which]) route_names_add(names, NAME_KEY, &text, 1), uses[which]++;
        else route_names_remove(names, NAME_KEY, &text, 1), uses[which]--;
    }
    for (char text = 0; text < NAMES; text++) REQUIRE(route_names_uses(names, NAME_KEY, &text, 1) >= uses[(int)text]);
}

/* An answer that is found is the last one given for its key, and the bound holds. */
static void change_answers(input *in) {
    route_answers table = {.size_max = 1024};
    uint32_t last[256] = {0};
    for (uint32_t steps = (uint32_t)take_number(in, 1); steps; steps--) {
        uint8_t key[8] = {(uint8_t)take_number(in, 1)};
        const route_answer *found = route_answers_find(&table, key, 1 + key[0] % 8);
        REQUIRE(!found || (found->count == 1 && found->numbers[0] == last[key[0]]));
        last[key[0]] = steps;
        route_answers_offer(&table, key, 1 + key[0] % 8, &steps, 1, 0);
        REQUIRE(table.size <= table.size_max);
    }
    route_answers_clear(&table);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    uint64_t options = take_number(&in, 1);
    route_names names = {0};
    if (options & 1) change_names(&in, &names);
    if (options & 2) change_answers(&in);
    route_names_add(&names, 0, "a", 1);
    route_names_add(&names, NAME_WORD_ANYWHERE, "b", 1);
    route_names_add(&names, NAME_HEADER, "h", 1);
    route_names_add(&names, NAME_SIGN_HEADER, "h", 1);
    route_names_add(&names, NAME_FIELD, "\1hb\1", 4);

    const uint8_t *key;
    uint8_t route[258] = {1, 'x'};
    route[2] = (uint8_t)take_bytes(&in, take_number(&in, 1), &key);
    store_bytes(route + 3, key, route[2]);
    uint8_t *properties = or_die(malloc(in.left + 6));
    /* A table's length is hard to guess, so mostly the rest is taken for the fields of one. */
    uint8_t *rest = options & 4 ? properties : store32(store16(properties, 0x2000), (uint32_t)in.left);
    size_t properties_size = (size_t)(store_bytes(rest, in.at, in.left) - properties);

    batch from = {0}, outbox = {0};
    for (int copies = 0; copies < 3; copies++)
        batch_add(&from, (const char *)route, 3u + route[2], (const char *)properties, properties_size, "", 0, 0);
    if (from.count) {
        route_counts totals = {.used_max = 16};
        routes r = {.totals = &totals, .grants.size_max = 1 << 20, .plans.size_max = 1 << 20};
        tally counts = {.id = 1};
        route_readers readers = {1, {&names}}, none = {0};
        route_reading reading = {1, &counts, options & 8, readers, readers, options & 16 ? none : readers};
        signature s;
        bool is_signed = route_sign(&s, &reading, 1, false, batch_at(&from, 0)->message);
        routes_set_outbox(&r, 0, &outbox, 0);
        routes_remember(&r, 1, false, &reading, &from, &(uint32_t){0}, options >> 5 & 1, options >> 5 == 7);
        REQUIRE(routes_scatter(&r, 2, &from, 3, 1, 0, NULL) == 0);
        REQUIRE(routes_scatter(&r, 1, &from, 3, 1, 0, NULL) == (is_signed ? 3 : 0));

        batch_move(&outbox, &from, 3);
        batch_remove_blind_keys(&outbox);
        message *shown = batch_at(&outbox, 0)->message;
        message_head head = {0};
        REQUIRE(properties_inspect(message_properties(shown), shown->head.properties_size, &head) == PROPERTIES_OK);
        REQUIRE(head.flags == shown->head.flags && !(head.flags & MESSAGE_BLIND_KEYS));
        routes_free(&r);
        route_counts_free(&totals);
    }
    batch_free(&from);
    batch_free(&outbox);
    route_names_free(&names);
    free(properties);
    return 0;
}
