/* Sends messages on an AMQP 0-9-1 client's socket. Each call takes them from the front of the batch. */
#pragma once
#include "client.h"

/* python: begin */
/* With either, nothing was sent. */
enum {
    SEND_NOT_PRESENTABLE = -1, /* One has blind keys, or properties that do not fit a frame. */
    SEND_NOT_IN_MEMORY = -2
};

/* Returns how many were flagged as redelivered. */
int64_t amqp091_deliver(client *c, uint16_t channel, const char *consumer_tag, uint8_t consumer_tag_size,
                        uint64_t first_tag, batch *entries, bool as_they_are);
/* The first, under a method whose payload is `before`, its route, and `after`. Returns 0 if it was sent. */
int64_t amqp091_send_content(client *c, uint16_t channel, const char *before, size_t before_size,
                             const char *after, size_t after_size, batch *entries);
/* python: end */
