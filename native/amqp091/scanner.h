/* The scanner for AMQP 0-9-1. It knows nothing of which channels are open: Python checks that, once for each event. */
#pragma once
#include "../scanner.h"

/* python: begin */
enum { SETTLE_OUTCOME = 3, SETTLE_MULTIPLE = 4, SETTLE_BY_REJECT = 8 };

enum {
    /* After these the frames cannot be told apart, and the scanner is deaf. */
    FAULT_FRAME_TOO_LARGE = 1, /* size, limit */
    FAULT_FRAME_END,           /* frame type, the octet */
    FAULT_FRAME_TYPE,          /* frame type */
    /* After these it is closing. */
    FAULT_UNEXPECTED_FRAME,    /* the frame type expected, the one that came */
    FAULT_MALFORMED_METHOD,    /* class and method */
    FAULT_MALFORMED_HEADER,
    FAULT_OTHER_CLASS,         /* the content header's class */
    FAULT_TABLE_TOO_DEEP,
    FAULT_BODY_OVERRUN,        /* frame size, what was left of the body */
    FAULT_TOO_MUCH_UNFINISHED, /* publishes, their bytes */
    /* After this it skips the body and goes on. */
    FAULT_BODY_TOO_LARGE       /* size, limit */
};

enum { UNFINISHED_COUNT_MAX = 2048, UNFINISHED_SIZE_MAX = 1073741824 };

scanner *amqp091_scanner_new(void);
void amqp091_set_limits(scanner *s, uint32_t frame_max, uint64_t body_max);
/* python: end */

uint32_t amqp091_frame_max(const scanner *s);
