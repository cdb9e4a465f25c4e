"""The named workloads that brokers are compared on."""

import random
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pamqp.common import FieldTable

from perf.load import OWN_ID, TURN, Load, Queue, Shape

KIB = 1024
MIB = 1024 * KIB
DELAY_MS = 2
LONG_TTL_MS = 300_000
SMALL = (Shape(100),)
PERSISTENT = (Shape(KIB, persistent=True),)


class Goal(NamedTuple):
    """The least for a rate and the most for the others, as a multiple of the peer's figure."""

    bound: float
    peer: str = "rabbitmq"  # Or "nats" or "baseline". With "leveret", the bound is on the figure itself.
    measure: Literal["rate", "broker_cpu_us", "p99_us", "syncs_per_1000"] = "rate"


@dataclass(frozen=True)
class Workload:
    name: str
    load: Load  # Without publishers, the declares are what is timed.
    goals: tuple[Goal, ...] = ()
    is_plain: bool = False  # NATS can run it, without the acks.
    tls: bool = False
    beside: Load | None = None  # Runs at the same time, unmeasured.
    churn_rate: float = 0  # Queues a second that another client declares, binds and deletes.
    nodes: int = 1
    workers: int | None = None  # It is then for Leveret alone, and counts its syncs.
    baseline: "Workload | None" = None  # Runs on Leveret, in turn with it.
    stand_in: Load | None = None  # For RabbitMQ, which lacks the feature.

    @property
    def counts_syncs(self) -> bool:
        return self.workers is not None

    def runs_on(self, broker: str) -> bool:
        return broker == "leveret" or self.workers is None

    def on(self, broker: str) -> "Workload":
        return replace(self, load=self.stand_in) if self.stand_in and broker == "rabbitmq" else self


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


def _cycling(name: str, key_count: int) -> Load:
    keys = tuple(f"region{number}.{TURN}.event" for number in range(10))
    return replace(_topic(name, keys, _REGIONS), turn_count=key_count)


def _headers() -> Load:
    load = _topic("headers", _KEYS, [""] * 10)
    wanted: list[FieldTable] = [{"region": f"region{number}"} for number in range(10)]
    return replace(
        load,
        exchange_type="headers",
        shapes=tuple(Shape(100, headers=one) for one in wanted),
        queues=tuple(replace(q, binding_arguments=one) for q, one in zip(load.queues, wanted, strict=True)),
    )


def _declares() -> Load:
    queues = tuple(Queue(f"perf.declares.{number}", (f"key.{number}",)) for number in range(2000))
    return Load(shapes=(), exchange="perf.declares", queues=queues)


def _churn() -> Workload:
    calm = Workload("churn", _cycling("churn", 5000))
    return replace(calm, goals=(Goal(0.8, "baseline"),), churn_rate=20, baseline=calm)


def _workers() -> Workload:
    few = Workload("workers", _durable("workers"), workers=2)
    goals = (Goal(0.85, "baseline"), Goal(1.5, "baseline", "syncs_per_1000"))
    return replace(few, goals=goals, workers=16, baseline=few)


def _feature(name: str, *shapes: Shape, arguments: FieldTable | None = None) -> Load:
    return acked(pairs(name, shapes or SMALL, arguments=arguments))


def _copied(header: str) -> Load:
    """To a second queue, by CC or BCC."""
    name = header.lower()
    load = acked(pairs(name, (Shape(100, headers={header: [f"perf.{name}.1"]}),), 2))
    return replace(load, publishers=load.publishers[:1], copies=2)


def _passed_on(name: str, arguments: FieldTable) -> Load:
    """Published to one queue, and consumed from the one that has its dead letters."""
    load = acked(pairs(name, SMALL, 2))
    first, second = load.queues
    arguments = arguments | {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": second.name}
    queues = (replace(first, arguments=arguments), second)
    return replace(load, queues=queues, publishers=load.publishers[:1], consumers=(second.name,))


def _delayed() -> Workload:
    load = _feature("delayed", Shape(100, headers={"x-delay": DELAY_MS}))
    load = replace(
        load,
        queues=tuple(replace(queue, binding_keys=(queue.name,)) for queue in load.queues),
        exchange="perf.delayed",
        exchange_type="x-delayed-message",
        exchange_arguments={"x-delayed-type": "direct"},
    )
    return Workload("delayed", load, _FIVE_TIMES, stand_in=_passed_on("delayed", {"x-message-ttl": DELAY_MS}))


_REGIONS = [f"region{number}.#" if number % 2 else f"region{number}.*.event" for number in range(10)]
_KEYS = tuple(f"region{number % 10}.device{number}.event" for number in range(1000))
_FRESH_KEYS = tuple(f"region{number}.{OWN_ID}.event" for number in range(10))
_QUORUM: FieldTable = {"x-queue-type": "quorum"}
_THRICE, _FIVE_TIMES = (Goal(3),), (Goal(5),)

MAIN = (
    Workload("transient", firehose("transient"), (Goal(35),), is_plain=True),
    Workload("acked", acked(pairs("acked", SMALL)), (Goal(50),)),
    Workload("durable", _durable("durable"), (Goal(15),)),
    Workload("topic", _topic("topic", _KEYS, _REGIONS), (Goal(70),), is_plain=True),
    Workload("fanout", _fanout(), (Goal(22),), is_plain=True),
    Workload(
        "chatty",
        acked(pairs("chatty", (Shape(256),), 200), window=1, prefetch=1),
        (Goal(4.2), Goal(1, "nats")),
        is_plain=True,
    ),
    Workload("pingpong", replace(pairs("pingpong", SMALL), window=1), (Goal(2.7),), is_plain=True),
    Workload("large", acked(pairs("large", (Shape(MIB),)), window=16), (Goal(1.3),), is_plain=True),
    Workload("quorum", _durable("quorum", _QUORUM), (Goal(12),)),
)
UNTIDY = (
    Workload("mixed", _mixed(), _THRICE),
    Workload("headers", _headers(), (Goal(20),)),
    Workload("many-keys", _cycling("many-keys", 200_000), (Goal(30),), is_plain=True),
    Workload("fresh-keys", _topic("fresh-keys", _FRESH_KEYS, _REGIONS), (Goal(30),), is_plain=True),
    _churn(),
    Workload("competing", _competing(), _THRICE),
    Workload("rpc", _rpc(), _THRICE),
    Workload("confirms", _confirms(), (Goal(1),)),
    Workload("tls", firehose("tls"), _THRICE, tls=True),
    Workload(
        "paced",
        replace(acked(pairs("paced", (Shape(256),))), publish_rate=10_000),
        (Goal(1 / 2.4, measure="broker_cpu_us"), Goal(1, measure="p99_us")),
        is_plain=True,
    ),
    Workload(
        "quiet",
        replace(pairs("quiet", SMALL), publish_rate=500),
        (Goal(5000, "leveret", "p99_us"),),
        beside=firehose("loud"),
    ),
)
_FEATURES = {
    "expiration": _feature("expiration", Shape(100, ttl_ms=LONG_TTL_MS)),
    "queue-ttl": _feature("queue-ttl", arguments={"x-message-ttl": LONG_TTL_MS}),
    "priorities": _feature(
        "priorities", *(Shape(100, priority=level) for level in range(5)), arguments={"x-max-priority": 4}
    ),
    "user-id": _feature("user-id", Shape(100, user_id="guest")),
    "cc": _copied("CC"),
    "bcc": _copied("BCC"),
    # RabbitMQ ignores the argument, so it runs this without the feature.
    "deduplication": _feature(
        "deduplication",
        Shape(100, headers={"x-deduplication-header": OWN_ID}),
        arguments={"x-message-deduplication": True},
    ),
    "mandatory": replace(_feature("mandatory"), mandatory=True),
    "transaction": replace(_feature("transaction"), commit_every=100),
    "dead-letter": replace(_passed_on("dead-letter", {}), rejecters=("perf.dead-letter.0",)),
}
FEATURES = (*(Workload(name, load, _FIVE_TIMES) for name, load in _FEATURES.items()), _delayed())
LARGER = (
    Workload("declares", _declares(), (Goal(2.5),)),
    _workers(),
    Workload("quorum-3", _durable("quorum", _QUORUM), (Goal(12),), nodes=3),
)
GROUPS: dict[str, tuple[Workload, ...]] = {
    "main": MAIN,
    "untidy": UNTIDY,
    "features": FEATURES,
    "larger": LARGER,
}
GROUPS["all"] = MAIN + UNTIDY + FEATURES + LARGER
BY_NAME = GROUPS | {workload.name: (workload,) for workload in GROUPS["all"]}


def select(names: tuple[str, ...]) -> list[Workload]:
    """Workloads and groups by name, each workload once."""
    return list({workload.name: workload for name in names for workload in BY_NAME[name]}.values())
