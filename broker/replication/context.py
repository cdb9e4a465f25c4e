"""What a replica needs of the worker around it. Replication itself does no I/O and reads no clock."""

from typing import Protocol

from broker.calls.queue_states import QueueState
from broker.ipc.store_protocol import RecordSink
from broker.queues.store_client import StoreClient
from broker.replication.pace import Pace
from broker.scheduling import Future, Scheduler


class ReplicaContext(Protocol):
    node_id: str
    scheduler: Scheduler
    store: StoreClient
    pace: Pace

    def is_live(self, node: str) -> bool: ...

    def wire_to(self, node: str, queue_id: int) -> RecordSink | None:
        """The connection to the worker that has this queue on that node. If it is not up, it is dialled."""

    def propose(self, state: QueueState) -> None:
        """A compare-and-swap that may fail, or apply much later, without a word."""

    def make_durable(self, queue_id: int) -> Future[dict[int, int]]:
        """Stops serving a queue that was not replicated, and writes all of it to the store.

        Gives the count of each sender's batches that it had taken.
        """

    def serve(self, queue_id: int) -> None:
        """Every in-sync replica now has what the store has, and the queue can be made from that."""

    def restate(self, queue_id: int) -> None:
        """A follower has caught up. Its entries' counts of returns may be from before it fell behind."""

    def wake(self, queue_id: int) -> None: ...

    def withdraw(self, queue_id: int) -> None: ...
