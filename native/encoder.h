/* Writes messages as AMQP frames. Each call takes its messages from the front of the batch. */
#pragma once
#include "batch.h"
#include "output.h"

typedef struct {
    uint16_t channel;
    uint32_t frame_max;
} framing;

/* basic.deliver for each entry, under consecutive delivery tags. Returns how many were redelivered. */
uint64_t encode_deliveries(output *out, framing to, const char *consumer_tag, uint8_t consumer_tag_size,
                           uint64_t first_tag, batch *entries);
/* One message, under a method whose payload is `before`, the message's route, and `after`. */
void encode_content(output *out, framing to, const char *before, size_t before_size, const char *after,
                    size_t after_size, batch *entries);
