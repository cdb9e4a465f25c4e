"""Prometheus metrics, under RabbitMQ's names where it has them."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

from broker import RABBITMQ_VERSION, VERSION
from broker.management.figures import QueueFigures
from broker.management.findings import Finding
from broker.management.findings.examiner import KINDS
from broker.management.mirror import SIZE_BUCKETS, Mirror, SeenQueue
from broker.native.batch import ENTRY_OVERHEAD
from broker.node import protocol
from broker.node.samples import NodeSample

PROTOCOL: Final = "amqp091"
Rows = Iterable[tuple[Iterable[str], float]]

# By the family that /metrics/detailed knows them under. A name that ends in _total is a counter's.
QUEUE_METRICS: Final[dict[str, dict[str, tuple[str, Callable[[SeenQueue], int]]]]] = {
    "queue_coarse_metrics": {
        "queue_messages_ready": ("Messages ready for consumers", lambda q: q.figures.messages_ready),
        "queue_messages_unacked": (
            "Messages delivered, not acked",
            lambda q: q.figures.messages_unacknowledged,
        ),
        "queue_messages": ("Ready and unacknowledged messages", lambda q: q.figures.messages),
    },
    "queue_consumer_count": {"queue_consumers": ("Consumers", lambda q: q.sample.report.consumers)},
    "queue_metrics": {
        "queue_messages_bytes": ("Size of all bodies", lambda q: q.figures.message_bytes),
        "queue_messages_ready_bytes": ("Size of ready bodies", lambda q: q.sample.report.ready_body_size),
        "queue_messages_unacked_bytes": (
            "Size of unacknowledged bodies",
            lambda q: q.sample.report.unacknowledged_body_size,
        ),
        "queue_messages_ready_ram": ("Ready messages in memory", lambda q: q.sample.report.ready_in_memory),
        "queue_process_memory_bytes": ("Memory that messages take", lambda q: q.sample.report.memory),
    },
    "queue_delivery_metrics": {
        "queue_messages_published_total": ("Messages taken", lambda q: q.figures.publish),
        "queue_messages_delivered_ack_total": ("Deliveries that need an ack", lambda q: q.figures.deliver),
        "queue_messages_delivered_total": ("Deliveries that need no ack", lambda q: q.figures.deliver_no_ack),
        "queue_messages_redelivered_total": ("Repeated deliveries", lambda q: q.figures.redeliver),
        "queue_messages_acked_total": ("Messages acknowledged", lambda q: q.figures.ack),
    },
}
DELIVERY_METRICS: Final = {
    "delivered": "deliver_get",
    "delivered_consume_manual_ack": "deliver",
    "delivered_consume_auto_ack": "deliver_no_ack",
    "delivered_get_manual_ack": "get",
    "delivered_get_auto_ack": "get_no_ack",
    "get_empty": "get_empty",
    "redelivered": "redeliver",
    "acknowledged": "ack",
}


def _family(name: str, meaning: str, labels: Iterable[str], rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, meaning, labels=list(labels))
    for values, value in rows:
        family.add_metric(list(values), value)
    return family


def _single(name: str, meaning: str, value: float, **labels: str) -> Metric:
    return _family(name, meaning, labels, [(labels.values(), value)])


def identity(node: NodeSample, endpoint: str) -> Iterator[Metric]:
    """Dashboards join every other metric on the first of these."""
    yield _single(
        "rabbitmq_identity_info",
        "The node and its cluster",
        1,
        rabbitmq_node=node.name,
        rabbitmq_cluster=node.cluster_name,
        rabbitmq_cluster_permanent_id=hashlib.sha256(node.cluster_name.encode()).hexdigest()[:22],
        rabbitmq_endpoint=endpoint,
    )
    versions = {"rabbitmq_version": RABBITMQ_VERSION, "erlang_version": "none", "product_version": VERSION}
    yield _single("rabbitmq_build_info", "Versions", 1, **versions)


def of_each_queue(queues: Iterable[SeenQueue], families: Iterable[str], prefix: str) -> Iterator[Metric]:
    labelled = [((queue.sample.vhost, queue.sample.name), queue) for queue in queues]
    for family in families:
        for name, (meaning, read) in QUEUE_METRICS[family].items():
            rows = ((labels, read(queue)) for labels, queue in labelled)
            yield _family(prefix + name, meaning, ("vhost", "queue"), rows)


def of_all_queues(mirror: Mirror) -> Iterator[Metric]:
    for name, (meaning, read) in itertools.chain(*(family.items() for family in QUEUE_METRICS.values())):
        if not name.endswith("_total"):  # A sum would fall when a queue is deleted. The global ones do not.
            yield _single("rabbitmq_" + name, meaning, sum(map(read, mirror.queues.values())))


def of_clients(mirror: Mirror) -> Iterator[Metric]:
    churn, channels = mirror.churn(), [channel for _, channel in mirror.channels()]
    consumers = sum(len(channel.consumers) for channel in channels)
    for name, meaning, value in (
        ("connections", "Open connections", len(mirror.connections)),
        ("channels", "Open channels", len(channels)),
        ("queues", "Queues", len(mirror.queues)),
        ("consumers", "Consumers", consumers),
        ("channel_messages_unconfirmed", "Messages not yet confirmed", sum(c.unconfirmed for c in channels)),
        ("connections_opened_total", "Connections opened", churn.connection_created),
        ("connections_closed_total", "Connections closed", churn.connection_closed),
        ("channels_opened_total", "Channels opened", churn.channel_created),
        ("channels_closed_total", "Channels closed", churn.channel_closed),
        ("queues_declared_total", "Queue declarations", churn.queue_declared),
        ("queues_created_total", "Queues created", churn.queue_created),
        ("queues_deleted_total", "Queues deleted", churn.queue_deleted),
    ):
        yield _single("rabbitmq_" + name, meaning, value)
    publishers = sum(channel.publishes.published > 0 for channel in channels)
    yield _single("rabbitmq_global_publishers", "Channels that have published", publishers, protocol=PROTOCOL)
    yield _single("rabbitmq_global_consumers", "Consumers", consumers, protocol=PROTOCOL)


def of_messages(mirror: Mirror) -> Iterator[Metric]:
    publishes, by_type = mirror.publishes(), {"classic": QueueFigures(), **mirror.queues_by_type()}
    unconfirmed = sum(channel.unconfirmed for _, channel in mirror.channels())
    for name, meaning, value in (
        ("received", "Messages published", publishes.publish),
        (
            "received_confirm",
            "Messages published with confirms",
            publishes.confirm + publishes.nack + unconfirmed,
        ),
        ("routed", "Messages put in queues", sum(totals.publish for totals in by_type.values())),
        ("confirmed", "Messages confirmed", publishes.confirm),
        ("unroutable_dropped", "Unroutable messages dropped", publishes.drop_unroutable),
        ("unroutable_returned", "Unroutable messages returned", publishes.return_unroutable),
    ):
        yield _single(f"rabbitmq_global_messages_{name}_total", meaning, value, protocol=PROTOCOL)
    for name, figure in DELIVERY_METRICS.items():
        rows = [((PROTOCOL, f"rabbit_{kind}_queue"), getattr(one, figure)) for kind, one in by_type.items()]
        meaning = f"Messages: {name.replace('_', ' ')}"
        yield _family(f"rabbitmq_global_messages_{name}_total", meaning, ("protocol", "queue_type"), rows)
    dead = mirror.dead_lettered()
    for reason in ("rejected", "expired", "maxlen", "delivery_limit"):
        yield _single(f"rabbitmq_global_messages_dead_lettered_{reason}_total", "Dead letters", dead[reason])
    sizes = HistogramMetricFamily("rabbitmq_message_size_bytes", "Sizes of messages", labels=["protocol"])
    counts = itertools.accumulate(mirror.sizes[top] for top in (*SIZE_BUCKETS, math.inf))
    buckets = list(zip((*map(str, SIZE_BUCKETS), "+Inf"), counts, strict=True))
    sizes.add_metric([PROTOCOL], buckets, publishes.size - ENTRY_OVERHEAD * publishes.publish)
    yield sizes


def of_node(node: NodeSample) -> Iterator[Metric]:
    for name, meaning, value in (
        ("erlang_uptime_seconds", "Time since the broker started", node.uptime_s),
        ("process_resident_memory_bytes", "Memory of all processes, shared pages once", node.memory),
        ("resident_memory_limit_bytes", "The memory high watermark", node.memory_limit),
        ("disk_space_available_bytes", "Free disk space", node.disk_free),
        ("disk_space_available_limit_bytes", "Free disk space that sets the alarm", node.disk_free_limit),
        ("process_open_fds", "Open descriptors of all processes", node.fd_used),
        ("process_max_fds", "The limit on each process's descriptors", node.fd_limit),
        ("alarms_memory_used_watermark", "1 during a memory alarm", "memory" in node.alarms),
        ("alarms_free_disk_space_watermark", "1 during a disk alarm", "disk" in node.alarms),
    ):
        yield _single("rabbitmq_" + name, meaning, value)


def of_leveret(mirror: Mirror, node: NodeSample, findings: list[Finding]) -> Iterator[Metric]:
    for name, meaning, field in (
        ("cpu_seconds_total", "Processor time; its rate is a worker's load", "cpu_s"),
        ("memory_bytes", "Memory, with its share of shared pages", "memory"),
        ("restarts_total", "How often it was started again", "restarts"),
    ):
        rows: Rows = (((one.name,), getattr(one, field)) for one in node.processes)
        yield _family("leveret_process_" + name, meaning, ["process"], rows)
    workers = {
        protocol.process_name(protocol.WORKER, s.report.number): s.report for s in mirror.samples(node.name)
    }
    rows = (((name, to), fill) for name, report in workers.items() for to, fill in report.ring_fill.items())
    yield _family("leveret_ring_fill_ratio", "How much of a ring is unread", ("process", "to"), rows)
    for position, what in enumerate(("connections", "queues")):
        rows = (((name,), mirror.load_of(node.name, one.number)[position]) for name, one in workers.items())
        yield _family(f"leveret_worker_{what}", f"The {what} that a worker owns", ["process"], rows)
    yield from _of_stores(node)
    kinds: Mapping[str, int] = {kind: sum(one.kind == kind for one in findings) for kind in KINDS}
    yield _family("leveret_findings", "What is wrong now", ["kind"], (((k,), n) for k, n in kinds.items()))


def _of_stores(node: NodeSample) -> Iterator[Metric]:
    if store := node.stores.get(protocol.PERSISTENT_STORE):
        yield SummaryMetricFamily("leveret_store_sync_seconds", "Syncs", store.syncs, store.sync_seconds)
        yield SummaryMetricFamily(
            "leveret_store_batch_entries", "Entries that a sync covers", store.syncs, store.entries_written
        )
    for name, meaning, field in (
        ("written_bytes_total", "Bytes written", "bytes_written"),
        ("live_bytes", "Bytes of messages on disk", "live_bytes"),
        ("garbage_bytes", "Bytes on disk that wait to be reclaimed", "garbage_bytes"),
    ):
        rows = (((role,), getattr(store, field)) for role, store in node.stores.items())
        yield _family("leveret_store_" + name, meaning, ["store"], rows)
