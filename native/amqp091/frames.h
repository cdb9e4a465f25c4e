/* The numbers of AMQP 0-9-1 framing: | type | channel | payload size | payload | end | */
#pragma once

enum {
    FRAME_METHOD = 1,
    FRAME_HEADER = 2,
    FRAME_BODY = 3,
    FRAME_HEARTBEAT = 8,
    FRAME_END = 0xce,
    FRAME_PREFIX_SIZE = 7,
    FRAME_OVERHEAD = 8,
    CONTENT_PREFIX_SIZE = 12, /* class, weight, body size */
    CLASS_BASIC = 60,
    BASIC_PUBLISH = 60 << 16 | 40,
    BASIC_DELIVER = 60 << 16 | 60,
    BASIC_ACK = 60 << 16 | 80,
    BASIC_REJECT = 60 << 16 | 90,
    BASIC_NACK = 60 << 16 | 120
};
