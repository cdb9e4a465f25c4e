"""Messages encoded once, ahead of the run."""

import math
import random
import re
from dataclasses import dataclass
from functools import lru_cache

from pamqp import frame
from pamqp.commands import Basic
from pamqp.header import ContentHeader

from perf._c import lib
from perf.client import CHANNEL, FRAME_OVERHEAD, FRAME_PREFIX
from perf.load import DIRECT_REPLY_TO, OWN_ID, TURN, Load, Shape

STAMP_SIZE: int = lib.PERF_STAMP_SIZE
FRAME_BODY = 3
FRAME_END = b"\xce"


@dataclass(frozen=True)
class Template:
    """A message's frames, cut after the stamp that starts its body."""

    head: bytes
    tail: bytes
    id_offsets: tuple[int, ...]
    turn_offset: int  # 0 for none.


def body_size(shape: Shape) -> int:
    return max(shape.size, STAMP_SIZE)


def publishes(load: Load, keys: tuple[str, ...], frame_max: int) -> list[Template]:
    """One full round of a publisher's keys and shapes."""
    reply_to = DIRECT_REPLY_TO if load.request_reply else None
    templates = []
    for turn in range(math.lcm(len(keys), len(load.shapes))):
        method = Basic.Publish(0, load.exchange, keys[turn % len(keys)], mandatory=load.mandatory)
        shape = load.shapes[turn % len(load.shapes)]
        templates.append(_template(frame.marshal(method, CHANNEL), load, shape, reply_to, frame_max))
    return templates


def replies(load: Load, frame_max: int) -> list[Template]:
    """These have no method frame, since only the request says where to send them."""
    return [_template(b"", load, shape, None, frame_max) for shape in load.shapes]


def _template(method: bytes, load: Load, shape: Shape, reply_to: str | None, frame_max: int) -> Template:
    properties = Basic.Properties(
        content_type="application/octet-stream",
        delivery_mode=2 if shape.persistent else 1,
        message_id=OWN_ID,
        correlation_id=OWN_ID if load.request_reply else None,
        reply_to=reply_to,
        priority=shape.priority,
        expiration=None if shape.ttl_ms is None else str(shape.ttl_ms),
        headers=shape.headers,
        user_id=shape.user_id,
    )
    header = frame.marshal(ContentHeader(0, body_size(shape), properties), CHANNEL)
    body_start, tail = _body_frames(body_size(shape), frame_max)
    return _marked(method + header + body_start, tail)


def for_nats(subject: str, shape: Shape) -> Template:
    size = body_size(shape)
    return _marked(f"PUB {subject} {size}\r\n".encode() + bytes(STAMP_SIZE), _nats_tail(size))


def _marked(head: bytes, tail: bytes) -> Template:
    id_offsets = tuple(found.start() for found in re.finditer(re.escape(OWN_ID.encode()), head))
    return Template(head, tail, id_offsets, max(0, head.find(TURN.encode())))


@lru_cache(maxsize=64)
def _nats_tail(size: int) -> bytes:
    return random.Random(size).randbytes(size - STAMP_SIZE) + b"\r\n"


@lru_cache(maxsize=64)
def _body_frames(size: int, frame_max: int) -> tuple[bytes, bytes]:
    # Random, so that nothing on the way gains by compressing it.
    body = memoryview(random.Random(size).randbytes(size))
    step = frame_max - FRAME_OVERHEAD
    parts = (body[at : at + step] for at in range(0, size, step))
    frames = b"".join(FRAME_PREFIX.pack(FRAME_BODY, CHANNEL, len(part)) + part + FRAME_END for part in parts)
    cut = FRAME_PREFIX.size + STAMP_SIZE
    return frames[:cut], frames[cut:]
