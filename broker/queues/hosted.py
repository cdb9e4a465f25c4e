"""What a worker needs of a queue, whatever its kind."""

from collections.abc import Callable, Mapping
from typing import Protocol

from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.links import ConsumerSink, Counts, QueueRequest, Receipt
from broker.queues.report import QueueReport, QueueSample
from broker.queues.storage import QueueStorage, Replication
from broker.scheduling import Future


class Enqueue(Protocol):
    def __call__(self, messages: Batch, receipt: Receipt | None, repeated: bool = False) -> None:
        """Empties `messages`. `repeated` ones may have been delivered by an earlier leader."""


class HostedQueue(Protocol):
    """Its consumers settle through the `Consumer` that it files with the host when it answers a Subscribe."""

    record: Queue
    storage: QueueStorage
    counters: QueueCounters  # A sender's session reads from `published` whether a batch was taken whole.

    async def recover(self, delivered_marks: Mapping[int, int]) -> None:
        """Reads what the persistent store has, before `start`. The marks are from a clean stop."""

    def start(self) -> None:
        """Until now it must send nothing to consumers or to other queues."""

    def configure(self, settings: QueueSettings) -> None: ...

    # Serving

    @property
    def enqueue(self) -> Enqueue: ...

    async def answer(self, request: QueueRequest, sink: ConsumerSink | None) -> Counts:
        """For a request that names the queue. Raises an AmqpError or QueueGone."""

    def note_consumer_gone(self) -> Future[None] | None:
        """Returns the deletion that this brings about, if it does."""

    def wake(self) -> None:
        """Its replication is no longer stalled."""

    # Reports and memory

    def report(self) -> QueueReport: ...

    def sample(self, last: QueueSample | None) -> QueueSample | None:
        """None if a monitor has nothing to learn. It is asked often, so that must be quick to tell."""

    def memory(self) -> int:
        """How much `page_out` could free."""

    def page_out(self) -> None: ...

    # The end

    def delivered_marks(self) -> Mapping[int, int]:
        """By log."""

    def pause_forwarding(self) -> None:
        """It is about to be withdrawn, and begins to send nothing more to other queues."""

    @property
    def is_forwarding(self) -> bool:
        """Something is on its way to other queues that its successor would send again."""

    async def withdraw(self, *, keep_all: bool) -> None:
        """Stops at once, and leaves its log. With `keep_all` it then writes there all that the log lacks."""

    def remove(self) -> None:
        """Stops, and deletes its messages."""


# The last argument is the host's consumers, by id.
QueueClass = Callable[
    [QueueContext, Queue, QueueSettings, Replication | None, dict[int, Consumer]], HostedQueue
]
