"""One connection's flow control: when it is read, what waits meanwhile, and when consumers get credit."""

from collections import deque
from typing import TYPE_CHECKING, Final, NamedTuple

from pamqp import commands

from broker.bounds import BOUNDS
from broker.front.barrier import PublishBarrier
from broker.native.batch import Batch
from broker.native.client import LARGE_BODY
from broker.native.poller import PUBLISH, SETTLE
from broker.scheduling import Future

if TYPE_CHECKING:
    from broker.front.connection import Connection
    from broker.front.subscription import Subscription

PARKED_EVENT_SIZE: Final = 200
FLOW_SHOWN_S: Final = 1.0
PARKED_SHARE: Final = 1 / 8  # Of the memory limit, for all connections. Beyond it each stops at once.


class Parked(NamedTuple):
    kind: int
    b: int
    c: int
    d: int
    count_: int
    payload: bytes
    messages: Batch | None
    position: int = 0

    @property
    def is_large(self) -> bool:
        return self.kind == PUBLISH and self.d > LARGE_BODY

    @property
    def size(self) -> int:
        return PARKED_EVENT_SIZE + (self.b if self.kind == PUBLISH else len(self.payload))


class Flow:
    __slots__ = (
        *("parked", "held_by_alarm", "told_blocked", "barrier", "paused", "caught_up", "_hung_up"),
        *("parked_size", "parked_large", "postponed"),
        *("_connection", "_in_flight", "_reasons", "_owing", "_flow_until_s", "_reply_size"),
    )

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        # A channel is in here while it waits, with what has come for it since.
        self.parked: dict[int, deque[Parked]] = {}
        # Those that wait for an alarm to end, and whether only publishes wait behind it.
        self.held_by_alarm: dict[int, bool] = {}
        self.told_blocked = False
        self.barrier = PublishBarrier()
        self.postponed = 0  # Deliveries whose settling waits at the barrier.
        self.paused = False
        self.caught_up: Future[None] | None = None  # While the client has too many replies unread.
        self._hung_up = False
        self._in_flight = 0
        self.parked_size = self.parked_large = 0
        self._reply_size = 0
        self._reasons: set[str] = set()
        self._owing: dict[Subscription, None] = {}
        self._flow_until_s = 0.0

    @property
    def state(self) -> str:
        context = self._connection.context
        if context.alarms:
            return "blocked" if self.told_blocked else "blocking"
        return (
            "flow"
            if "credit" in self._reasons or context.scheduler.elapsed_s < self._flow_until_s
            else "running"
        )

    def _pause(self, reason: str, paused: bool) -> None:
        (self._reasons.add if paused else self._reasons.discard)(reason)
        if self._connection.is_writable and (self.paused or self._reasons):
            self.paused = bool(self._reasons)
            self._connection.socket.pause(self.paused)

    def hold_still(self, still: bool) -> None:
        self._connection.socket.hold_still(still)
        self._connection.socket.pause(self.paused)

    @property
    def is_settled(self) -> bool:
        socket = self._connection.socket
        return not (self._in_flight or socket.backlog or socket.is_within_publish)

    # Publishers

    def charge(self, size: int) -> None:
        self._in_flight += size
        if self._in_flight > BOUNDS.publish_credit:
            self._pause("credit", True)

    def refund(self, size: int) -> None:
        self._in_flight -= size
        if self.paused and self._in_flight <= BOUNDS.publish_credit * 3 // 4 and "credit" in self._reasons:
            self._flow_until_s = self._connection.context.scheduler.elapsed_s + FLOW_SHOWN_S
            self._pause("credit", False)

    def park(self, channel: int, event: Parked) -> None:
        context, size = self._connection.context, event.size
        position = self.barrier.note_parked(event.kind == PUBLISH)
        self.parked.setdefault(channel, deque()).append(event._replace(position=position))
        if event.kind != PUBLISH and channel in self.held_by_alarm:
            self.held_by_alarm[channel] = False
        self.parked_size += size
        self.parked_large += event.is_large
        context.parked_size += size
        shared_max = context.host.context.memory_limit * PARKED_SHARE / len(context.routes.links)
        if self.parked_size > BOUNDS.parked_size or (context.alarms and context.parked_size > shared_max):
            self._pause("parked", True)

    def unparked(self, event: Parked) -> None:
        self.parked_size -= event.size
        self.parked_large -= event.is_large
        self._connection.context.parked_size -= event.size
        if self.paused and self.parked_size <= BOUNDS.parked_size // 2:
            self._pause("parked", False)

    def may_overtake(self, channel: int, kind: int) -> bool:
        """Acks pass publishes that an alarm holds, so that consumers go on. They then wait at the barrier."""
        found = self._connection.channels.get(channel)
        return kind == SETTLE and bool(
            self.held_by_alarm.get(channel) and found and not found.publisher.transaction
        )

    def postpone(self, count: int) -> None:
        """A client that acks far more than it publishes is what ends an alarm, so it is let through."""
        self.postponed += count
        if self.postponed - count <= BOUNDS.postponed_settles < self.postponed:
            self._connection.context.scheduler.soon(self._connection.take_parked_publishes)

    def block(self, channel: int | None) -> None:
        """For a publish under an alarm. Without a channel it is a large one, which stays unread."""
        if channel is None:
            self._pause("large", True)
        else:
            self.held_by_alarm[channel] = all(event.kind == PUBLISH for event in self.parked[channel])
        if not self.told_blocked and self._connection.can("connection.blocked"):
            reason = " & ".join(f"low on {alarm}" for alarm in self._connection.context.alarms)
            self._connection.send(commands.Connection.Blocked, reason=reason)
        self.told_blocked = True

    def unblock(self) -> None:
        if self.told_blocked and self._connection.can("connection.blocked"):
            self._connection.send(commands.Connection.Unblocked)
        self.told_blocked = False
        self._pause("large", False)

    # Consumers

    def credit_when_drained(self, subscription: "Subscription") -> None:
        self._owing[subscription] = None
        self._connection.socket.watch_drain(BOUNDS.send_backlog)

    def note_replies(self, size: int) -> None:
        """Counts what was written that needs no credit, since the socket last drained."""
        self._reply_size += size
        if self._reply_size > BOUNDS.send_backlog:
            self._connection.socket.watch_drain(BOUNDS.send_backlog)
            if self._reply_size > BOUNDS.unread_replies and not self.caught_up:
                self.caught_up = Future()
                self._pause("unread", True)
                self._drop_if_stuck()

    def note_hang_up(self) -> None:
        self._hung_up = True
        self._drop_if_stuck()

    def _drop_if_stuck(self) -> None:
        """A client that has gone will never read, and so would never be read to its end."""
        if self._hung_up and self.caught_up:
            connection = self._connection
            connection.context.scheduler.soon(lambda: connection.abort("client left with its replies unread"))

    def on_drained(self) -> None:
        self._reply_size = 0
        if caught_up := self.caught_up:
            self.caught_up = None
            self._pause("unread", False)
            caught_up.resolve(None)
        owing, self._owing = self._owing, {}
        for subscription in owing:
            subscription.give_credit()

    def stop(self) -> None:
        """The connection is closing: it must be read to see that through, and nothing parked matters."""
        self.parked.clear()
        self._connection.context.parked_size -= self.parked_size
        self.parked_size = self.parked_large = 0
        self.barrier.drop_all()
        self.held_by_alarm.clear()
        self._owing.clear()
        self._reasons.clear()
        self.caught_up = None
        self._in_flight = -(2**62)
        self.paused = False
        self._connection.socket.pause(False)
