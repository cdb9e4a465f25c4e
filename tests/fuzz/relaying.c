/* Whatever property list the scanner accepts can be abridged and spliced into another that it accepts. */
#include "relaying.h"

#include "composing.h"
#include "input.h"
#include "properties.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char names[] = "\1a\2CC", field[] = "\1aV";
    input in = {data, size};
    size_t capacity = take_number(&in, 1);
    bool keeps_expiration = take_number(&in, 1) & 1;
    batch b = {0};
    for (int copies = 0; copies < 2; copies++) batch_add(&b, "\0\1k", 3, (const char *)in.at, in.left, "body", 4, 0);
    if (!batch_count(&b)) return 0;

    uint8_t *out = or_die(malloc(capacity + 1));
    likeness found = batch_abridge(&b, 0, 5, names, sizeof names - 1, out, capacity);
    REQUIRE(found.count == (found.size <= capacity ? 2 : 0));
    message_head head = {0};
    if (found.count) REQUIRE(properties_inspect(out + 5, found.size - 5, &head) == PROPERTIES_OK);
    free(out);

    int64_t numbers[2], wanted[2] = {-1, INT64_MAX};
    batch_header_integers(&b, 0, 2, "a", numbers);
    REQUIRE(batch_splice(&b, 0, 1, "", 0, names, sizeof names - 1, field, sizeof field - 1, keeps_expiration, 0));
    REQUIRE(batch_set_header_integers(&b, 0, 2, "a", wanted));
    batch_header_integers(&b, 0, 2, "a", numbers);
    REQUIRE(!memcmp(numbers, wanted, sizeof wanted) && !memcmp(message_body(batch_at(&b, 0)->message), "body", 4));
    batch_free(&b);
    return 0;
}
