"""The metrics of the queues that this node leads."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Final

from broker.management.metrics.scrape import Objects, Scrape, Series
from broker.management.mirror import SeenQueue
from broker.reports import QueueReport

# After "queue_" or "channel_": the meaning, and the field of QueueFigures and that of DeliveryCounters.
DELIVERIES: Final = {
    "get_ack_total": ("Gets that need an ack", "get", "got"),
    "get_total": ("Gets that need no ack", "get_no_ack", "got_no_ack"),
    "get_empty_total": ("Gets that found nothing", "get_empty", "got_nothing"),
    "messages_delivered_ack_total": ("Deliveries that need an ack", "deliver", "delivered"),
    "messages_delivered_total": ("Deliveries that need no ack", "deliver_no_ack", "delivered_no_ack"),
    "messages_redelivered_total": ("Repeated deliveries", "redeliver", "redelivered"),
    "messages_acked_total": ("Messages acknowledged", "ack", "acknowledged"),
}
_DETAILS: Final[dict[str, tuple[str, Callable[[QueueReport], float]]]] = {
    "consumer_utilisation": ("Share of time in which consumers kept up", lambda r: r.consumer_utilisation),
    "process_memory_bytes": ("Memory that it takes", lambda r: r.memory),
    "messages_bytes": ("Size of all bodies", lambda r: r.ready_body_size + r.unacknowledged_body_size),
    "messages_ready_bytes": ("Size of ready bodies", lambda r: r.ready_body_size),
    "messages_unacked_bytes": ("Size of unacknowledged bodies", lambda r: r.unacknowledged_body_size),
    "messages_ram": ("Messages in memory", lambda r: r.ready_in_memory + r.unacknowledged_in_memory),
    "messages_ram_bytes": ("Size of the bodies in memory", lambda r: r.body_size_in_memory),
    "messages_ready_ram": ("Ready messages in memory", lambda r: r.ready_in_memory),
    "messages_unacked_ram": ("Unacknowledged messages in memory", lambda r: r.unacknowledged_in_memory),
    "messages_persistent": ("Persistent messages", lambda r: r.persistent),
    "messages_paged_out": (
        "Messages that are only on disk",
        lambda r: r.ready + r.unacknowledged - r.ready_in_memory - r.unacknowledged_in_memory,
    ),
    "messages_paged_out_bytes": (
        "Size of the bodies that are only on disk",
        lambda r: r.ready_body_size + r.unacknowledged_body_size - r.body_size_in_memory,
    ),
}


def _queues(scrape: Scrape) -> Objects[SeenQueue]:
    return Objects(("vhost", "queue"), [((one.sample.vhost, one.sample.name), one) for one in scrape.queues])


def _reports(scrape: Scrape) -> Objects[QueueReport]:
    labels, members = _queues(scrape)
    return Objects(labels, [(name, one.sample.report) for name, one in members])


def _info(scrape: Scrape) -> Series:
    samples = (one.sample for one in scrape.queues)
    rows = (((one.vhost, one.name, f"rabbit_{one.type}_queue", "leader"), 1) for one in samples)
    return Series(
        "queue_info", "A queue's type", ("vhost", "queue", "queue_type", "membership"), lambda: rows
    )


def lengths(scrape: Scrape) -> Iterator[Series]:
    reports = _reports(scrape)
    yield reports.series("queue_messages_ready", "Messages ready for consumers", lambda r: r.ready)
    yield reports.series(
        "queue_messages_unacked", "Messages delivered, not acked", lambda r: r.unacknowledged
    )
    yield reports.series("queue_messages", "Ready and unacked messages", lambda r: r.ready + r.unacknowledged)
    yield _info(scrape)


def consumers(scrape: Scrape) -> Iterator[Series]:
    yield _reports(scrape).series("queue_consumers", "Consumers", lambda r: r.consumers)
    yield _info(scrape)


def details(scrape: Scrape) -> Iterator[Series]:
    def head_timestamp(queue: SeenQueue) -> int | None:
        known = queue.sample.report.head_timestamp
        return scrape.stored_head_timestamps.get((queue.sample.vhost, queue.sample.name), known)

    reports, counted = _reports(scrape), scrape.mirror.counted
    yield from consumers(scrape)
    for name, (meaning, read) in _DETAILS.items():
        yield reports.series(f"queue_{name}", meaning, read)
    yield reports.series(
        "queue_disk_reads_total", "Messages read", lambda r: r.disk_reads, counted["disk_reads"]
    )
    yield reports.series(
        "queue_disk_writes_total", "Messages written", lambda r: r.disk_writes, counted["disk_writes"]
    )
    for series in (
        reports.series("queue_consumer_capacity", *_DETAILS["consumer_utilisation"]),
        reports.series("queue_messages_persistent_bytes", "Their bodies", lambda r: r.persistent_body_size),
        _queues(scrape).series(
            "queue_head_message_timestamp", "The first message's timestamp", head_timestamp
        ),
    ):
        yield series._replace(total=None)


def deliveries(scrape: Scrape) -> Iterator[Series]:
    queues = _queues(scrape)
    for name, (meaning, figure, _) in DELIVERIES.items():
        yield queues.series(
            f"queue_{name}", meaning, attrgetter(f"figures.{figure}"), getattr(scrape.all_queues, figure)
        )


def waiting_letters(scrape: Scrape) -> Series:
    meaning = "Dead letters that their targets have yet to take"
    return _reports(scrape).series("queue_messages_dlx", meaning, lambda r: r.dead_letters)
