/* Makes messages, and copies of them with another route or other properties. */
#pragma once
#include "batch.h"

/* python: begin */
/* Appends a new message. False if the properties are malformed or a size is out of range. */
bool batch_add(batch *b, const char *route, size_t route_size, const char *properties,
               size_t properties_size, const char *body, size_t body_size, unsigned flags);
/* Gives one entry a new message with the same body, and `flags` added. False as for batch_add. */
bool batch_rewrite(batch *b, uint64_t position, const char *route, size_t route_size,
                   const char *properties, size_t properties_size, unsigned flags);
/* Of the first `count`, gives those flagged MESSAGE_DIRECT_REPLY this reply-to instead, if there is room. */
void batch_address_replies(batch *b, uint64_t count, const char *address, uint8_t address_size,
                           size_t properties_max);
/* Takes out every BCC header. Returns the size of the largest property list that is left. */
uint64_t batch_remove_blind_keys(batch *b);
/* Sets a header to the count of returns, in each entry that has any. */
void batch_note_returns(batch *b, const char *header);
/* python: end */
