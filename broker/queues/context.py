"""What all the queues of one worker share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from broker.capabilities import Capabilities
from broker.definitions.records import Queue
from broker.native.batch import ALL, IN_PERSISTENT, IN_TRANSIENT, Envelope
from broker.native.pageable import PageableMemory
from broker.queues.links import QueueLink
from broker.queues.store_client import StoreClient
from broker.scheduling import Future, Scheduler


class Directory(Protocol):
    """How a queue finds others, for the messages that it passes on."""

    version: int  # It rises whenever a route may have changed.

    def resolve_run(self, vhost: str, exchange: str, envelope: Envelope) -> tuple[list[Queue], bool]:
        """With whether every message with the same keys (CC and BCC too) and x-delay goes the same way."""

    def link_to(self, queue: Queue) -> QueueLink: ...


@dataclass
class Jobs:
    """Totals of the work that a clean stop must see through, such as letters on their way."""

    begun: int = 0
    done: int = 0

    def begin(self, count: int = 1) -> None:
        self.begun += count

    def finish(self, count: int = 1) -> None:
        self.done += count


@dataclass
class QueueContext:
    scheduler: Scheduler
    directory: Directory
    # Removes a queue's definition, and resolves once that is in force. Fails with an AmqpError.
    undeclare: Callable[[Queue], Future[None]]
    persistent: StoreClient = field(default_factory=lambda: StoreClient(IN_PERSISTENT))
    transient: StoreClient = field(default_factory=lambda: StoreClient(IN_TRANSIENT))
    capabilities: Capabilities = field(default_factory=Capabilities)  # Of the cluster's members.
    started: bool = False
    stopping: bool = False  # Nothing more expires, is dropped or falls due.
    jobs: Jobs = field(default_factory=Jobs)
    short_of_memory: bool = False
    memory_limit: int = ALL  # The node's.
    pageable: PageableMemory = field(default_factory=PageableMemory)
    # By reason, queue type and strategy. The reason "confirmed" is for letters that their targets have.
    dead_lettered: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    def start(self) -> None:
        self.started = True

    def begin_stopping(self) -> None:
        self.stopping = True

    def set_memory_limit(self, size: int) -> None:
        if size:  # 0 only stops publishers.
            self.memory_limit = size

    def note_shortage(self, is_short: bool) -> None:
        self.short_of_memory = is_short

    @property
    def held_max(self) -> int:
        """For a consumer with no prefetch count. The 48 bytes for each delivery cannot be paged out."""
        return max(0xFFFF, self.memory_limit // 256)
