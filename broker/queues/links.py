"""The one interface between a channel and a queue, wherever the queue is.

Calls on one link take effect in order, so a get, a purge or a count sees what was sent before it.
"""

import abc
import enum
from collections.abc import Sequence
from typing import Final, NamedTuple, Protocol

import msgspec

from broker.native.batch import Batch
from broker.scheduling import Future

# In place of a queue's id, one with this bit is a session's: see Attach.
SESSION_BIT: Final = 1 << 62
# With that, and Capability.RECLAIM: no publisher would hear of a refusal.
UNCONFIRMED_BIT: Final = 1 << 61
# As a refused tag: the session is over, and the queue never saw these messages.
NOT_HERE: Final = 2**64 - 1
# In a message's tag: its sender keeps it if it is refused, so it must not be dead-lettered as well.
KEPT_IF_REFUSED: Final = 1 << 62
# As a place in line: its leader gave it none.
NO_PLACE: Final = 2**64 - 1


class Receipt(Protocol):
    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        """One queue's answer. Unless `safe`, all its messages are in doubt. It has none of the refused."""


class Notice(enum.IntEnum):
    CANCELLED = 1  # The queue is gone.
    WANTS_GRANT = 2  # It has messages for a consumer whose channel shares one prefetch count.
    GRANT_SPENT = 3  # What the deliveries before this did not use of the grant is given back.
    MOVED = 4  # The queue is no longer served here, and has taken back what the consumer held.


class ConsumerSink(Protocol):
    def deliver(self, messages: Batch, count: int, size: int) -> None:
        """Empties `messages`. Both ends number a consumer's deliveries from 0."""

    def notify(self, notice: Notice) -> None: ...


class _Request(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Subscribe(_Request, frozen=True):
    """The answer's `messages` is its place in line. The first release gives 0."""

    queue_id: int
    consumer_id: int
    no_ack: bool
    prefetch: int = 0
    shared_prefetch: bool = False
    exclusive: bool = False
    priority: int = 0
    cancel_on_failover: bool = False


class Get(_Request, frozen=True):
    """A consumer of at most one message, which is delivered before the answer."""

    queue_id: int
    consumer_id: int
    no_ack: bool


class Cancel(_Request, frozen=True):
    """No delivery follows the answer. What the consumer holds can still be settled."""

    consumer_id: int


class Release(_Request, frozen=True):
    """Cancels, and requeues all that they hold."""

    consumer_ids: list[int]


class SharePrefetch(_Request, frozen=True):
    consumer_id: int
    shared: bool


class SetPrefetch(_Request, frozen=True):
    consumer_id: int
    prefetch: int


class Count(_Request, frozen=True):
    """For a declare, so it counts as a use of the queue."""

    queue_id: int


class Purge(_Request, frozen=True):
    queue_id: int


class Delete(_Request, frozen=True):
    queue_id: int
    if_unused: bool = False
    if_empty: bool = False


class Sync(_Request, frozen=True):
    """Answered once what was settled before it is on disk."""

    queue_id: int


class Attach(_Request, frozen=True):
    """Opens a session, in which a sender's batches are numbered so that a repeated one is recognised.

    The answer's `messages` is a batch number: of those below it, the leader cannot tell which it has.
    Its `consumers` is the leader's epoch.
    """

    queue_id: int
    session: int
    sender: int
    first_number: int
    resent_below: int  # Earlier batches may have reached an earlier leader.


# The rest need Capability.RECLAIM. One that names another epoch than the queue's fails with QueueGone.


class AwaitEnd(_Request, frozen=True):
    """Answered when this leader stops serving, behind all that it has delivered."""

    queue_id: int
    epoch: int
    waiter: int  # Its earlier request fails, so that those of closed links do not pile up.


class Checkpoint(_Request, frozen=True):
    """Answered once any later leader would know what was settled before it."""

    queue_id: int
    epoch: int
    with_letters: bool  # A dead letter stays in the log, like a ready message, until its target has it.


class Recall(_Request, frozen=True):
    """Makes the entries below these indexes, one for each lane, ready to be claimed. Gives the epoch."""

    queue_id: int
    ends: list[int]


class Reclaim(_Request, frozen=True):
    """A consumer of an earlier leader's, and what it holds. One that holds much needs several.

    The answer is its place in line, or 0 if it has none, and how many of its claims came too late.
    """

    queue_id: int
    epoch: int
    consumer: Subscribe
    delivered: int
    uncredited: int
    place: int  # With 0 it only holds.
    claims: bytes = b""  # See native/claims.h.
    is_last: bool = True


class Resettle(_Request, frozen=True):
    """What an earlier leader may not have passed on. The answer's `consumers` is as for a Reclaim."""

    queue_id: int
    epoch: int
    outcome: int
    claims: bytes


class NoteGone(_Request, frozen=True):
    """A consumer has left, and no leader heard of it. It may have been an auto-delete queue's last."""

    queue_id: int
    epoch: int


class CallRoll(_Request, frozen=True):
    """From a new leader to a worker of its node. Answered once that has nothing more to reclaim."""

    queue_id: int
    epoch: int


class Describe(_Request, frozen=True):
    """Within a node. If `subject` is subscribed or holds something, one message is delivered before the
    answer. Its body is the Reclaim that would make that consumer again."""

    consumer_id: int
    subject: int


ClaimRequest = AwaitEnd | Checkpoint | Recall | Reclaim | Resettle | NoteGone
QueueRequest = (
    (
        Subscribe
        | Get
        | Cancel
        | Release
        | SharePrefetch
        | SetPrefetch
        | Count
        | Purge
        | Delete
        | Sync
        | Attach
    )
    | ClaimRequest
    | CallRoll
    | Describe
)


def consumer_started_by(request: QueueRequest) -> int | None:
    """Such a request needs a sink."""
    if isinstance(request, Subscribe | Get | Describe):
        return request.consumer_id
    return request.consumer.consumer_id if isinstance(request, Reclaim) else None


class Counts(NamedTuple):
    messages: int = 0
    consumers: int = 0


class QueueGone(Exception):
    """The queue was deleted while the request was on its way."""


class QueueLink(Protocol):
    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        """Empties `messages`. With none, the receipt waits for what the queue took earlier."""

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        """Fails with an AmqpError or QueueGone."""

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        """Of the consumer's deliveries in [first, end), those that it still holds."""

    def credit(self, consumer_id: int, size: int) -> None: ...

    def grant(self, consumer_id: int, count: int) -> None: ...


class MovingLink(abc.ABC):
    """A link to a queue whose leader can change. Deliveries outlast that, unless they cannot be reclaimed."""

    @abc.abstractmethod
    async def begin_commit(self, deliveries: list[tuple[int, int]]) -> int | None:
        """Each is a consumer's id and a number of its deliveries. None if one can no longer be settled."""

    @abc.abstractmethod
    def end_commit(self, begun: int) -> bool:
        """Takes what `begin_commit` gave. Returns whether the queue has taken nothing back since."""
