/* The scanner's check of a property list, without the frames that a fuzzer finds hard to keep whole. */
#include "properties.h"

#include "input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    message_head head = {0};
    if (properties_inspect(data, size, &head) == PROPERTIES_OK) REQUIRE(head.properties_size <= size);
    return 0;
}
