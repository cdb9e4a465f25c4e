/* The scanner's check of a property list, without the frames that a fuzzer finds hard to keep whole. */
#include "properties.h"

#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    message_head head = {0};
    if (properties_inspect(data, size, &head) == PROPERTIES_OK) REQUIRE(head.properties_size <= size);
    header_place place = properties_find_header(data, size, "a");
    REQUIRE(place.table <= place.field && place.field <= place.value && place.value <= place.end && place.end <= size);
    return 0;
}
