"""One client's flow control: when it is read, and when its consumers get credit."""

from collections.abc import Callable
from typing import Final, Protocol

from broker.bounds import BOUNDS
from broker.front.context import FrontContext
from broker.scheduling import Future

FLOW_SHOWN_S: Final = 1.0


class Wire(Protocol):
    """A client's connection, as flow control sees it."""

    def pause(self, paused: bool) -> None: ...

    def watch_drain(self, backlog: int) -> None:
        """Asks for one `Flow.on_drained`, once the unsent output is this small."""

    def tell_blocked(self, reason: str | None) -> None:
        """None is for the end of it."""

    def abort(self, reason: str) -> None: ...


class Flow:
    __slots__ = (
        *("told_blocked", "paused", "caught_up", "in_flight"),
        *("_context", "_wire", "_hung_up", "_reasons", "_owing", "_flow_until_s", "_reply_size"),
    )

    def __init__(self, context: FrontContext, wire: Wire) -> None:
        self._context, self._wire = context, wire
        self.told_blocked = False
        self.paused = False
        self.caught_up: Future[None] | None = None  # While the client has too many replies unread.
        self.in_flight = 0  # Bytes published, for which a receipt is due.
        self._hung_up = False
        self._reply_size = 0
        self._reasons: set[str] = set()
        self._owing: dict[Callable[[], None], None] = {}
        self._flow_until_s = 0.0

    @property
    def state(self) -> str:
        if self._context.alarms:
            return "blocked" if self.told_blocked else "blocking"
        is_held = "credit" in self._reasons or self._context.scheduler.elapsed_s < self._flow_until_s
        return "flow" if is_held else "running"

    def pause(self, reason: str, paused: bool) -> None:
        """It is read again once no reason is left."""
        (self._reasons.add if paused else self._reasons.discard)(reason)
        if self.paused or self._reasons:
            self.paused = bool(self._reasons)
            self._wire.pause(self.paused)

    # Publishers

    def charge(self, size: int) -> None:
        self.in_flight += size
        if self.in_flight > BOUNDS.publish_credit:
            self.pause("credit", True)

    def refund(self, size: int) -> None:
        self.in_flight -= size
        if self.paused and self.in_flight <= BOUNDS.publish_credit * 3 // 4 and "credit" in self._reasons:
            self._flow_until_s = self._context.scheduler.elapsed_s + FLOW_SHOWN_S
            self.pause("credit", False)

    def block(self) -> None:
        """For a publish under an alarm."""
        if not self.told_blocked:
            self.told_blocked = True
            self._wire.tell_blocked(" & ".join(f"low on {alarm}" for alarm in self._context.alarms))

    def block_unread(self) -> None:
        """For a large one, which stays in the socket."""
        self.pause("large", True)
        self.block()

    def unblock(self) -> None:
        if self.told_blocked:
            self.told_blocked = False
            self._wire.tell_blocked(None)
        self.pause("large", False)

    # Consumers

    def credit_when_drained(self, give_credit: Callable[[], None]) -> None:
        self._owing[give_credit] = None
        self._wire.watch_drain(BOUNDS.send_backlog)

    def note_replies(self, size: int) -> None:
        """Counts what was written that needs no credit, since the socket last drained."""
        self._reply_size += size
        if self._reply_size > BOUNDS.send_backlog:
            self._wire.watch_drain(BOUNDS.send_backlog)
            if self._reply_size > BOUNDS.unread_replies and not self.caught_up:
                self.caught_up = Future()
                self.pause("unread", True)
                self._drop_if_stuck()

    def note_hang_up(self) -> None:
        self._hung_up = True
        self._drop_if_stuck()

    def _drop_if_stuck(self) -> None:
        """A client that has gone will never read, and so would never be read to its end."""
        if self._hung_up and self.caught_up:
            self._context.scheduler.soon(lambda: self._wire.abort("client left with its replies unread"))

    def on_drained(self) -> None:
        self._reply_size = 0
        if caught_up := self.caught_up:
            self.caught_up = None
            self.pause("unread", False)
            caught_up.resolve(None)
        owing, self._owing = self._owing, {}
        for give_credit in owing:
            give_credit()

    def stop(self) -> None:
        """The connection is closing, and must be read to see that through."""
        self._owing.clear()
        self._reasons.clear()
        self.caught_up = None
        self.in_flight = -(2**62)
        self.paused = False
        self._wire.pause(False)
