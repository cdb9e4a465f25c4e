"""The metrics of the node as a whole."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Final

from prometheus_client.metrics_core import HistogramMetricFamily, Metric, SummaryMetricFamily

from broker import RABBITMQ_VERSION, VERSION
from broker.calls import protocol
from broker.calls.samples import NodeSample
from broker.management.findings.examiner import KINDS
from broker.management.metrics.scrape import Rows, Scrape, Series, listed, single
from broker.native.routes import SIZE_BOUNDS

PROTOCOL: Final = "amqp091"
_DELIVERIES: Final = {
    "delivered": "deliver_get",
    "delivered_consume_manual_ack": "deliver",
    "delivered_consume_auto_ack": "deliver_no_ack",
    "delivered_get_manual_ack": "get",
    "delivered_get_auto_ack": "get_no_ack",
    "get_empty": "get_empty",
    "redelivered": "redeliver",
    "acknowledged": "ack",
}
# These are shown from the start, so that a rate does not miss the first dead letter.
_CLASSIC: Final = [("classic", "disabled"), ("classic", "at-most-once")]
_QUORUM: Final = [("quorum", "disabled"), ("quorum", "at-most-once"), ("quorum", "at-least-once")]
_DEATHS: Final = {
    "rejected": _CLASSIC + _QUORUM,
    "expired": _CLASSIC + _QUORUM,
    "maxlen": _CLASSIC + _QUORUM[:2],
    "delivery_limit": _QUORUM,
    "confirmed": _QUORUM[2:],
}


def identity(node: NodeSample, endpoint: str) -> Iterator[Metric]:
    """Dashboards join every other metric on the first of these."""
    yield single(
        "identity_info",
        "The node and its cluster",
        1,
        rabbitmq_node=node.name,
        rabbitmq_cluster=node.cluster_name,
        rabbitmq_cluster_permanent_id=hashlib.sha256(node.cluster_name.encode()).hexdigest()[:22],
        rabbitmq_endpoint=endpoint,
    ).each("rabbitmq_")
    versions = {"rabbitmq_version": RABBITMQ_VERSION, "erlang_version": "none", "product_version": VERSION}
    yield single("build_info", "Versions", 1, **versions).each("rabbitmq_")


def churn(scrape: Scrape) -> Iterator[Series]:
    counts = scrape.mirror.churn()
    yield single("connections_opened_total", "Connections opened", counts.connection_created)
    yield single("connections_closed_total", "Connections closed", counts.connection_closed)
    yield single("channels_opened_total", "Channels opened", counts.channel_created)
    yield single("channels_closed_total", "Channels closed", counts.channel_closed)
    yield single("queues_declared_total", "Queue declarations", counts.queue_declared)
    yield single("queues_created_total", "Queues created", counts.queue_created)
    yield single("queues_deleted_total", "Queues deleted", counts.queue_deleted)


def use(scrape: Scrape) -> Iterator[Series]:
    node = scrape.mirror.own
    yield single("process_resident_memory_bytes", "Memory of all processes, shared pages once", node.memory)
    yield single("disk_space_available_bytes", "Free disk space", node.disk_free)
    yield single("process_open_fds", "Open descriptors of all processes", node.fd_used)


def limits(scrape: Scrape) -> Iterator[Series]:
    node = scrape.mirror.own
    yield single("erlang_uptime_seconds", "Time since the broker started", node.uptime_s)
    yield single("resident_memory_limit_bytes", "The memory high watermark", node.memory_limit)
    yield single("disk_space_available_limit_bytes", "Free space that sets the alarm", node.disk_free_limit)
    yield single("process_max_fds", "The limit on each process's descriptors", node.fd_limit)


def persister(scrape: Scrape) -> Iterator[Series]:
    stores = scrape.mirror.own.stores.values()
    yield single("io_write_bytes_total", "Bytes that the stores wrote", sum(s.bytes_written for s in stores))
    yield single("msg_store_write_total", "Entries written", sum(s.entries_written for s in stores))
    yield single("msg_store_read_total", "Entries read", scrape.mirror.counted["disk_reads"])
    if store := scrape.mirror.own.stores.get(protocol.PERSISTENT_STORE):
        yield single("io_sync_ops_total", "Syncs", store.syncs)
        yield single("io_sync_time_seconds_total", "Time in syncs", store.sync_seconds)


def logins(scrape: Scrape) -> Iterator[Series]:
    counts = {PROTOCOL: scrape.mirror.logins(), "http": scrape.http_logins}
    for name, meaning, rows in (
        ("auth_attempts_total", "Logins tried", [((by,), sum(one)) for by, one in counts.items()]),
        ("auth_attempts_succeeded_total", "Logins granted", [((by,), one[0]) for by, one in counts.items()]),
        ("auth_attempts_failed_total", "Logins refused", [((by,), one[1]) for by, one in counts.items()]),
    ):
        yield listed(name, meaning, ("protocol",), rows)


def vhost_status(scrape: Scrape) -> Iterator[Series]:
    rows = [((name,), 1) for name in scrape.mirror.own.vhosts if scrape.covers(name)]
    yield listed("vhost_status", "1, since a vhost cannot stop by itself", ("vhost",), rows)


def exchange_names(scrape: Scrape) -> Iterator[Series]:
    rows = [(row[:3], 1) for row in scrape.exchanges if scrape.covers(row[0])]
    yield listed("exchange_name", "An exchange and its type", ("vhost", "exchange", "type"), rows)


def exchange_bindings(scrape: Scrape) -> Iterator[Series]:
    rows = [(row[:3], row[3]) for row in scrape.exchanges if scrape.covers(row[0])]
    yield listed("exchange_bindings", "Bindings from an exchange", ("vhost", "exchange", "type"), rows)


def overall(scrape: Scrape) -> Iterator[Series]:
    mirror, channels = scrape.mirror, [channel for _, channel in scrape.mirror.channels()]
    consumers = sum(len(channel.consumers) for channel in channels)
    publishers = sum(channel.publishes.published > 0 for channel in channels)
    yield single("connections", "Open connections", len(mirror.connections))
    yield single("channels", "Open channels", len(channels))
    yield single("queues", "Queues", len(mirror.queues))
    yield single("consumers", "Consumers", consumers)
    yield single("global_publishers", "Channels that have published", publishers, protocol=PROTOCOL)
    yield single("global_consumers", "Consumers", consumers, protocol=PROTOCOL)
    yield single("alarms_memory_used_watermark", "1 during a memory alarm", "memory" in mirror.own.alarms)
    yield single("alarms_free_disk_space_watermark", "1 during a disk alarm", "disk" in mirror.own.alarms)
    yield single("unreachable_cluster_peers_count", "Members that do not answer", scrape.unreachable_count)
    yield from _of_messages(scrape, sum(channel.unconfirmed for channel in channels))


def _of_messages(scrape: Scrape, unconfirmed: int) -> Iterator[Series]:
    publishes = scrape.publishes
    for name, meaning, value in (
        ("received", "Messages published", publishes.publish),
        ("received_confirm", "Those with confirms", publishes.confirm + publishes.nack + unconfirmed),
        ("routed", "Messages put in queues", scrape.mirror.counted["routed"]),
        ("confirmed", "Messages confirmed", publishes.confirm),
        ("unroutable_dropped", "Unroutable messages dropped", publishes.drop_unroutable),
        ("unroutable_returned", "Unroutable messages returned", publishes.return_unroutable),
    ):
        yield single(f"global_messages_{name}_total", meaning, value, protocol=PROTOCOL)
    for name, figure in _DELIVERIES.items():
        rows = [
            ((PROTOCOL, f"rabbit_{kind}_queue"), getattr(one, figure)) for kind, one in scrape.by_type.items()
        ]
        meaning = f"Messages: {name.replace('_', ' ')}"
        yield listed(f"global_messages_{name}_total", meaning, ("protocol", "queue_type"), rows)
    deaths = scrape.mirror.deaths()
    for reason, usual in _DEATHS.items():
        rows = [
            ((f"rabbit_{kind}_queue", strategy.replace("-", "_")), deaths[reason, kind, strategy])
            for kind, strategy in sorted({*usual, *(key[1:] for key in deaths if key[0] == reason)})
        ]
        labels = ("queue_type", "dead_letter_strategy")
        yield listed(f"global_messages_dead_lettered_{reason}_total", f"Dead letters: {reason}", labels, rows)


def message_sizes(scrape: Scrape) -> Metric:
    counts, size_sum = scrape.mirror.sizes()
    buckets = zip((*map(str, SIZE_BOUNDS), "+Inf"), itertools.accumulate(counts), strict=True)
    sizes = HistogramMetricFamily("rabbitmq_message_size_bytes", "Sizes of bodies", labels=["protocol"])
    sizes.add_metric([PROTOCOL], list(buckets), size_sum)
    return sizes


def of_leveret(scrape: Scrape) -> Iterator[Metric]:
    yield from (series.each("leveret_") for series in _of_processes(scrape))
    if store := scrape.mirror.own.stores.get(protocol.PERSISTENT_STORE):
        yield SummaryMetricFamily("leveret_store_sync_seconds", "Syncs", store.syncs, store.sync_seconds)
        yield SummaryMetricFamily(
            "leveret_store_batch_entries", "Entries that a sync covers", store.syncs, store.entries_written
        )
    kinds = Counter(one.kind for one in scrape.findings)
    yield listed("findings", "What is wrong now", ("kind",), [((k,), kinds[k]) for k in KINDS]).each(
        "leveret_"
    )


def _of_processes(scrape: Scrape) -> Iterator[Series]:
    mirror, node = scrape.mirror, scrape.mirror.own
    for name, meaning, field in (
        ("cpu_seconds_total", "Processor time; its rate is a worker's load", "cpu_s"),
        ("memory_bytes", "Memory, with its share of shared pages", "memory"),
        ("restarts_total", "How often it was started again", "restarts"),
    ):
        rows: Rows = [((one.name,), getattr(one, field)) for one in node.processes]
        yield listed("process_" + name, meaning, ("process",), rows)
    workers = {
        protocol.process_name(protocol.WORKER, s.report.number): s.report for s in mirror.samples(node.name)
    }
    rows = [((name, to), fill) for name, report in workers.items() for to, fill in report.ring_fill.items()]
    yield listed("ring_fill_ratio", "How much of a ring is unread", ("process", "to"), rows)
    for position, what in enumerate(("connections", "queues")):
        rows = [((name,), mirror.load_of(node.name, one.number)[position]) for name, one in workers.items()]
        yield listed(f"worker_{what}", f"The {what} that a worker owns", ("process",), rows)
    for name, meaning, field in (
        ("written_bytes_total", "Bytes written", "bytes_written"),
        ("live_bytes", "Bytes of messages on disk", "live_bytes"),
        ("garbage_bytes", "Bytes on disk that wait to be reclaimed", "garbage_bytes"),
    ):
        rows = [((role,), getattr(store, field)) for role, store in node.stores.items()]
        yield listed("store_" + name, meaning, ("store",), rows)
