"""The load generator proper: PerfTest's options turned into a load, and its progress printed."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from pamqp import commands
from pamqp.common import FieldTable

from perf.address import Address
from perf.client import Client
from perf.errors import PerfError
from perf.load import Load, Queue, Shape, declare
from perf.report import figure
from perf.totals import Histogram, Totals
from perf.traffic import Traffic

QUEUES_MAX = 100_000
# Once publishing has ended, a backlog is followed for this long, and silence for that long.
DRAIN_S = 10.0
SILENCE_S = 5.0


@dataclass(frozen=True, kw_only=True)
class Options:
    producers: int
    consumers: int
    queue: str | None
    queue_pattern: str | None
    queue_pattern_from: int | None
    queue_pattern_to: int | None
    queue_args: FieldTable
    quorum_queue: bool
    auto_delete: bool
    predeclared: bool
    exchange: str | None
    exchange_type: str
    routing_key: str | None
    size: int
    flag: tuple[str, ...]
    confirm: int
    qos: int
    autoack: bool
    multi_ack_every: int
    rate: float | None
    consumer_rate: float | None
    pmessages: int
    cmessages: int
    window: int


def plan(options: Options) -> Load:
    if not options.producers and not options.consumers:
        raise PerfError("nothing to do without producers and consumers")
    if not options.autoack and 0 < options.qos < options.multi_ack_every:
        raise PerfError("--multi-ack-every is larger than --qos, so no ack would ever be sent")
    exchange = options.exchange
    if exchange is None:
        exchange = "" if options.predeclared else options.exchange_type
    names = _queue_names(options)
    consumers = tuple(names[number % len(names)] for number in range(options.consumers))
    named = bool(options.queue or options.queue_pattern)
    shared_key = options.routing_key
    if shared_key is None and not named and (exchange or not names):
        shared_key = secrets.token_hex(8)
    keys = names if shared_key is None else [shared_key]

    persistent = "persistent" in options.flag
    arguments: FieldTable = options.queue_args | ({"x-queue-type": "quorum"} if options.quorum_queue else {})
    replicated = arguments.get("x-queue-type") in ("quorum", "stream")
    queues = tuple(
        Queue(
            name,
            binding_keys=(name if shared_key is None else shared_key,) if exchange else (),
            durable=persistent or replicated,
            auto_delete=options.auto_delete and not replicated,
            arguments=arguments,
        )
        for name in names
    )
    _check_names(exchange, options.exchange_type, queues, keys)
    publishers = tuple((keys[number % len(keys)],) for number in range(options.producers))
    copies = _copies(options, exchange, names, publishers, shared=shared_key is not None)
    if options.window and not copies:
        raise PerfError("--window needs producers whose messages all go to this run's consumers")
    return Load(
        shapes=(Shape(options.size, persistent),),
        publishers=publishers,
        consumers=consumers,
        queues=queues,
        exchange=exchange,
        exchange_type=options.exchange_type,
        copies=copies,
        mandatory="mandatory" in options.flag,
        window=options.window,
        confirm_window=options.confirm,
        prefetch=options.qos,
        ack_every=0 if options.autoack else max(1, options.multi_ack_every),
        publish_rate=options.rate or 0,
        consume_rate=options.consumer_rate or 0,
        publish_limit=options.pmessages,
        consume_limit=options.cmessages if consumers else 0,
    )


def _queue_names(options: Options) -> list[str]:
    if options.queue_pattern:
        first, last = options.queue_pattern_from, options.queue_pattern_to
        if first is None or last is None or not 0 <= last - first < QUEUES_MAX:
            raise PerfError(f"--queue-pattern needs -F and -T, spanning 1 to {QUEUES_MAX:,} queues")
        try:
            return [options.queue_pattern % number for number in range(first, last + 1)]
        except (TypeError, ValueError) as error:
            raise PerfError("--queue-pattern needs exactly one number field, such as %d or %03d") from error
    if options.queue:
        names = [name.strip() for name in options.queue.split(",")]
        if not all(names):
            raise PerfError("--queue holds an empty name")
        return list(dict.fromkeys(names))
    if options.quorum_queue or (options.predeclared and options.consumers):
        raise PerfError("name the queue with --queue or --queue-pattern")
    return [f"perf-{secrets.token_hex(8)}" for _ in range(options.consumers)]


def _check_names(exchange: str, exchange_type: str, queues: tuple[Queue, ...], keys: list[str]) -> None:
    try:
        commands.Exchange.Declare(0, exchange, exchange_type).marshal()
        for queue in queues:
            commands.Queue.Declare(0, queue.name, arguments=queue.arguments).marshal()
        for key in keys:
            commands.Basic.Publish(0, exchange, key).marshal()
    except (TypeError, ValueError) as error:
        rule = "names may hold letters, digits, spaces and -_.:@#,/+, and names and keys up to 255 bytes"
        raise PerfError(f"{error}: {rule}") from error


def _copies(
    options: Options,
    exchange: str,
    names: list[str],
    publishers: tuple[tuple[str, ...], ...],
    *,
    shared: bool,
) -> int:
    """How often this run's consumers get each message; zero when there is no single answer."""
    consumed = set(names[: options.consumers])
    if not publishers or (exchange and options.predeclared):
        return 0
    if exchange and (shared or options.exchange_type in ("fanout", "headers")):
        return len(consumed)
    return int(all(key in consumed for (key,) in publishers))


def generate(
    address: Address,
    load: Load,
    *,
    predeclared: bool,
    seconds: float,
    interval_s: float,
    say: Callable[[str], None],
) -> list[str]:
    """Run until the time or a limit is reached, or Ctrl-C. Returns the faults found."""
    if not predeclared:
        with Client(address) as client:
            declare(client, load)
    with Traffic(address, load) as traffic:
        silent_s = 0.0
        try:
            silent_s = _follow(traffic, load, seconds or math.inf, interval_s, say)
        except KeyboardInterrupt:
            say("interrupted")
        measured = traffic.totals()
        traffic.stop_publishing()
        settled = traffic.run(0 if load.consume_rate else DRAIN_S, stall_s=SILENCE_S - silent_s)
        backlog_remains = not settled and (bool(load.consume_rate) or _moves(traffic))
        final = traffic.totals()
    for line in _summary(load, measured, final):
        say(line)
    faults = final.damage()
    if (
        load.confirm_window
        and not backlog_remains
        and (owed := final.published - final.confirmed - final.nacked)
    ):
        faults.append(f"{owed:,} messages were never confirmed")
    if load.copies and not load.consume_limit and not backlog_remains:
        faults += final.miscount(load.copies)
        checked = "order, size and count"
    else:
        checked = "order and size, but not count"
    if final.delivered and not faults:
        say(f"checked: {checked}")
    return faults


def _moves(traffic: Traffic) -> bool:
    before = traffic.totals()
    traffic.run(1)
    span = traffic.totals() - before
    return bool(span.received or span.confirmed)


def _follow(
    traffic: Traffic, load: Load, seconds: float, interval_s: float, say: Callable[[str], None]
) -> float:
    """Print progress. Returns how long nothing has come since the last message was sent."""
    last = traffic.totals()
    silent_s = 0.0
    while last.seconds < seconds and silent_s < SILENCE_S:
        if traffic.run(min(interval_s, seconds - last.seconds)):
            break
        now = traffic.totals()
        span, last = now - last, now
        say(_progress(load, span, now.seconds))
        all_sent = 0 < load.publish_limit * len(load.publishers) == now.published
        silent_s = silent_s + span.seconds if all_sent and not span.received + span.confirmed else 0
    return silent_s


def _progress(load: Load, span: Totals, at_s: float) -> str:
    counts = {
        "sent": span.published if load.publishers else None,
        "confirmed": span.confirmed if load.confirm_window else None,
        "nacked": span.nacked or None,
        "returned": span.returned or None,
        "received": span.received if load.consumers else None,
    }
    parts = [f"time {at_s:.3f} s"]
    parts += [
        f"{name}: {count / span.seconds:,.0f} msg/s" for name, count in counts.items() if count is not None
    ]
    if span.blocked:
        parts.append("blocked by the broker")
    return ", ".join(parts + _latencies(span))


def _latencies(span: Totals) -> list[str]:
    def spread(histogram: Histogram) -> str:
        return "/".join(f"{value:.0f}" for value in histogram.percentiles_us(0, 50, 75, 95, 99, 100))

    kinds = {"consumer": span.latency, "confirm": span.confirm_latency}
    return [
        f"min/median/75th/95th/99th/max {kind} latency: {spread(histogram)} µs"
        for kind, histogram in kinds.items()
        if histogram
    ]


def _summary(load: Load, measured: Totals, final: Totals) -> list[str]:
    lines = []
    if load.publishers:
        lines.append(f"sending rate avg: {measured.published / measured.seconds:,.0f} msg/s")
    if load.consumers:
        lines.append(f"receiving rate avg: {measured.received / measured.seconds:,.0f} msg/s")
    lines += _latencies(final)
    counts = {
        "confirmed": final.confirmed,
        "nacked": final.nacked,
        "returned": final.returned,
        "received from other runs": final.received - final.delivered,
    }
    extras = "".join(f", {name}: {count:,}" for name, count in counts.items() if count)
    lines.append(f"sent: {final.published:,}, received: {final.received:,}{extras}")
    if messages := max(final.published, final.received):
        lines.append(f"generator CPU: {figure(final.cpu_seconds * 1e6 / messages)} µs per message")
    return lines
