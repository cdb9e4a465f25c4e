"""What a queue of any kind tells about itself."""

import msgspec

from broker.queues.counters import QueueCounters


class QueueReport(msgspec.Struct, array_like=True, gc=False):
    id: int
    ready: int = 0
    unacknowledged: int = 0
    ready_body_size: int = 0
    unacknowledged_body_size: int = 0
    ready_in_memory: int = 0
    memory: int = 0
    consumers: int = 0
    consumers_with_room: int = 0
    active_consumer: int | None = None  # With a single active consumer.
    oldest_enqueued_ms: int | None = None  # Of the ready messages, if there are any and it is known.
    counters: QueueCounters = msgspec.field(default_factory=QueueCounters)
    persistent: int = 0  # Ready or not, as are the next two.
    persistent_body_size: int = 0
    body_size_in_memory: int = 0
    head_timestamp: int | None = None  # Of the first message, ready or not, if that is in memory.
    disk_reads: int = 0  # Messages, as are the writes.
    disk_writes: int = 0
    utilisation: float | None = None  # An older node gives none.
    unacknowledged_on_disk: int = 0
    is_head_on_disk: bool = False
    dead_letters: int = 0  # That their targets have yet to take.
    obstacle: str | None = None  # What they wait for.
    ready_high: int = 0  # Of a priority above the lowest.
    ready_returned: int = 0
    dead_letters_body_size: int = 0  # Of those that have met an obstacle.

    @property
    def consumer_utilisation(self) -> float:
        """The share of recent time in which no message had to wait for a consumer with room."""
        return (
            self.consumers_with_room / max(1, self.consumers)
            if self.utilisation is None
            else self.utilisation
        )

    @property
    def unacknowledged_in_memory(self) -> int:
        return self.unacknowledged - self.unacknowledged_on_disk


class QueueSample(msgspec.Struct, array_like=True, gc=False):
    vhost: str
    name: str
    type: str
    report: QueueReport
    limited: bool  # In length or size.
    waiting_room: bool  # Its messages expire into another queue, so it needs no consumer.
