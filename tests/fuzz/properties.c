/* The scanner's check of a property list, without the frames that a fuzzer finds hard to keep whole. */
#include "properties.h"

#include "composing.h"
#include "input.h"
#include "intercepting.h"

static void intercept(const uint8_t *data, size_t size) {
    batch b = {0};
    if (!batch_add(&b, "\0", 2, (const char *)data, size, "body", 4, 0)) return;
    batch_intercept(&b, 1, &(interception){"\1aV", "\1bt\1", 3, 4, size & 1, size & 2, 5});
    message *m = batch_at(&b, 0)->message;
    message_head head = {0};
    REQUIRE(properties_inspect(message_properties(m), m->head.properties_size, &head) == PROPERTIES_OK);
    REQUIRE(head.flags == m->head.flags && !memcmp(message_body(m), "body", 4));
    header_place forced = properties_find_header(message_properties(m), head.properties_size, "b");
    REQUIRE(forced.end - forced.value == 2 && !memcmp(message_properties(m) + forced.value, "t\1", 2));
    batch_free(&b);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    message_head head = {0};
    if (properties_inspect(data, size, &head) == PROPERTIES_OK) REQUIRE(head.properties_size <= size);
    header_place place = properties_find_header(data, size, "a");
    REQUIRE(place.table <= place.field && place.field <= place.value && place.value <= place.end && place.end <= size);
    intercept(data, size);
    return 0;
}
