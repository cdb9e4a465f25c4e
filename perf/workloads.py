"""The named workloads that brokers are compared on."""

import random
from dataclasses import dataclass, replace

from pamqp.common import FieldTable

from perf.load import OWN_ID, Load, Queue, Shape

KIB = 1024
MIB = 1024 * KIB
SMALL = (Shape(100),)
PERSISTENT = (Shape(KIB, persistent=True),)


@dataclass(frozen=True)
class Workload:
    name: str
    load: Load
    floor: float | None = None  # Both are multiples of RabbitMQ's rate.
    target: float | None = None
    cluster_target: float | None = None
    p99_target_us: float | None = None
    tls: bool = False
    beside: Load | None = None  # Runs at the same time, unmeasured.


def pairs(name: str, shapes: tuple[Shape, ...], count: int = 1, arguments: FieldTable | None = None) -> Load:
    """A publisher, a queue and a consumer, `count` times."""
    names = tuple(f"perf.{name}.{number}" for number in range(count))
    return Load(
        shapes=shapes,
        queues=tuple(Queue(queue, arguments=arguments or {}) for queue in names),
        publishers=tuple((queue,) for queue in names),
        consumers=names,
    )


def acked(load: Load, window: int = 5000, prefetch: int = 1000) -> Load:
    return replace(load, window=window, prefetch=prefetch, ack_every=1)


def firehose(name: str) -> Load:
    return replace(pairs(name, SMALL), window=5000)


def _durable(name: str, arguments: FieldTable | None = None) -> Load:
    return replace(acked(pairs(name, PERSISTENT, arguments=arguments)), confirm_window=1000)


def _topic(name: str, keys: tuple[str, ...], patterns: list[str]) -> Load:
    queues = tuple(Queue(f"perf.{name}.{number}", (pattern,)) for number, pattern in enumerate(patterns))
    return Load(
        shapes=SMALL,
        exchange=f"perf.{name}",
        exchange_type="topic",
        queues=queues,
        publishers=(keys,),
        consumers=tuple(queue.name for queue in queues),
        window=5000,
    )


def _fanout() -> Load:
    load = _topic("fanout", ("",), [""] * 10)
    return replace(load, exchange_type="fanout", shapes=(Shape(KIB),), copies=10, window=1000)


def _mixed() -> Load:
    choose = random.Random(0).choice
    shapes = tuple(
        Shape(
            size=choose((32, 100, 100, 256, 256, 700, KIB, 5 * KIB)),
            priority=choose(range(5)),
            # Long enough that nothing expires, so the count can still be checked.
            ttl_ms=choose((None, 300_000, 600_000, 900_000 + turn)),
            headers={f"header-{n}": f"value-{turn}-{n}" if n % 2 else turn * n for n in range(10)},
        )
        for turn in range(101)
    )
    return acked(pairs("mixed", shapes, arguments={"x-max-priority": 4}))


def _competing() -> Load:
    load = acked(pairs("competing", SMALL), window=625, prefetch=125)
    return replace(load, publishers=load.publishers * 8, consumers=load.consumers * 8)


def _rpc() -> Load:
    load = pairs("rpc", SMALL)
    return replace(load, publishers=load.publishers * 50, request_reply=True, window=1)


def _confirms() -> Load:
    # Without consumers, since a consumer's ack would let a broker confirm without its disk.
    return replace(pairs("confirms", PERSISTENT, 100), consumers=(), copies=0, confirm_window=1)


_REGIONS = [f"region{number}.#" if number % 2 else f"region{number}.*.event" for number in range(10)]
_KEYS = tuple(f"region{number % 10}.device{number}.event" for number in range(1000))
_FRESH_KEYS = tuple(f"region{number}.{OWN_ID}.event" for number in range(10))

MAIN = (
    Workload("transient", firehose("transient"), 10, 25),
    Workload("acked", acked(pairs("acked", SMALL)), 10, 25),
    Workload("durable", _durable("durable"), 3, 7),
    Workload("topic", _topic("topic", _KEYS, _REGIONS), 10, 35),
    Workload("fanout", _fanout(), 6, 20),
    Workload("chatty", acked(pairs("chatty", (Shape(256),), 200), window=1, prefetch=1), 2, 4),
    Workload("pingpong", replace(pairs("pingpong", SMALL), window=1), 1, 3),
    Workload("large", acked(pairs("large", (Shape(MIB),)), window=16), 0.7, 1.3),
    Workload("quorum", _durable("quorum", {"x-queue-type": "quorum"}), target=6, cluster_target=3),
)
UNTIDY = (
    Workload("mixed", _mixed(), target=3),
    Workload("fresh-keys", _topic("fresh-keys", _FRESH_KEYS, _REGIONS), target=3),
    Workload("competing", _competing(), target=3),
    Workload("rpc", _rpc(), target=3),
    Workload("confirms", _confirms(), target=1),
    Workload("tls", firehose("tls"), target=3, tls=True),
    Workload("paced", replace(pairs("paced", SMALL), publish_rate=10_000)),
    Workload(
        "quiet", replace(pairs("quiet", SMALL), publish_rate=500), p99_target_us=5000, beside=firehose("loud")
    ),
)
GROUPS = {"main": MAIN, "untidy": UNTIDY, "all": MAIN + UNTIDY}
BY_NAME = GROUPS | {workload.name: (workload,) for workload in MAIN + UNTIDY}


def select(names: tuple[str, ...]) -> list[Workload]:
    """Workloads and groups by name, each workload once."""
    return list({workload.name: workload for name in names for workload in BY_NAME[name]}.values())
