"""Keeps what a client sends in order, while one of its channels waits for an answer or for an alarm."""

from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final, NamedTuple

from broker.bounds import BOUNDS
from broker.front.barrier import PublishBarrier
from broker.front.context import FrontContext
from broker.front.flow import Flow
from broker.scheduling import Future, spawn

CALL_SIZE: Final = 500  # The memory that one takes, without its messages.
PARKED_SHARE: Final = 1 / 8  # Of the memory limit, for all connections. Beyond it each stops at once.


class Parked(NamedTuple):
    call: Callable[[], bool | None]  # One that publishes returns whether its messages were taken.
    size: int
    position: int
    is_publish: bool = False
    is_large: bool = False
    packet: bytes | None = None  # From which another worker could make the same call.


class Parking:
    __slots__ = (
        *("channels", "barrier", "size", "large_count", "handlers_waiting"),
        *("_context", "_flow", "_held_by_alarm", "_postponed", "_when_idle", "_is_stopped"),
    )

    def __init__(self, context: FrontContext, flow: Flow) -> None:
        self._context, self._flow = context, flow
        # A channel is in here while it waits, with what has come for it since.
        self.channels: dict[int, deque[Parked]] = {}
        self.barrier = PublishBarrier()
        self.size = self.large_count = self.handlers_waiting = 0
        # Those that wait for an alarm to end, and whether only publishes wait behind it.
        self._held_by_alarm: dict[int, bool] = {}
        self._postponed = 0  # Deliveries whose settling waits at the barrier.
        self._when_idle: Callable[[], object] | None = None
        self._is_stopped = False

    def run(
        self, channel: int, handler: Coroutine[Future[Any], None, None], on_error: Callable[[Exception], None]
    ) -> None:
        """The channel waits until the handler is done."""
        outcome = spawn(handler, Exception)
        if waits := not outcome.done:
            self.handlers_waiting += 1
            self.channels.setdefault(channel, deque())

        def on_done() -> None:
            if outcome.error:
                on_error(outcome.error)
            if waits:
                self._context.scheduler.soon(go_on)

        def go_on() -> None:
            self.handlers_waiting -= 1
            self.resume(channel)

        outcome.then(on_done)

    def park(self, channel: int, call: Callable[[], None], packet: bytes | None = None) -> None:
        if channel in self._held_by_alarm:
            self._held_by_alarm[channel] = False
        size = CALL_SIZE + len(packet or b"")
        self._add(channel, Parked(call, size, self.barrier.note_parked(False), packet=packet))

    def park_publish(self, channel: int, call: Callable[[], bool], size: int, *, is_large: bool) -> None:
        """For a channel that waits, or under an alarm."""
        waits = channel in self.channels
        self._add(channel, Parked(call, CALL_SIZE + size, self.barrier.note_parked(True), True, is_large))
        if not waits:
            self._hold_for_alarm(channel)

    def _add(self, channel: int, parked: Parked) -> None:
        context = self._context
        self.channels.setdefault(channel, deque()).append(parked)
        self._count(parked.size, parked.is_large)
        shared_max = context.host.context.memory_limit * PARKED_SHARE / len(context.routes.links)
        if self.size > BOUNDS.parked_size or (context.alarms and context.parked_size > shared_max):
            self._flow.pause("parked", True)

    def _count(self, size: int, large_count: int) -> None:
        self.size += size
        self.large_count += large_count
        self._context.count_parked(size)

    def _hold_for_alarm(self, channel: int) -> None:
        self._held_by_alarm[channel] = all(parked.is_publish for parked in self.channels[channel])
        self._flow.block()

    def holds_only_publishes(self, channel: int) -> bool:
        """For an alarm. Acks may pass those, so that consumers go on. They then wait at the barrier."""
        return self._held_by_alarm.get(channel, False)

    def resume(self, channel: int, *, despite_alarms: bool = False) -> None:
        waiting = self.channels.pop(channel, None)
        while waiting and not self._is_stopped:
            waits_again = channel in self.channels
            if waits_again or (waiting[0].is_publish and self._context.alarms and not despite_alarms):
                waiting.extendleft(self.channels.get(channel, ()))
                self.channels[channel] = waiting
                if not waits_again:
                    self._hold_for_alarm(channel)
                break
            self._call(waiting.popleft())
        if self._when_idle and not self.channels:
            self.once_idle(self._when_idle)

    def _call(self, parked: Parked) -> None:
        self._count(-parked.size, -parked.is_large)
        if self._flow.paused and self.size <= BOUNDS.parked_size // 2:
            self._flow.pause("parked", False)
        self.barrier.call_at(parked.position, parked.call)

    def take_publishes(self) -> None:
        """Even if an alarm is on."""
        while self._held_by_alarm and not self._is_stopped:
            channel = next(iter(self._held_by_alarm))
            del self._held_by_alarm[channel]
            self.resume(channel, despite_alarms=True)

    def postpone(self, count: int) -> None:
        """A client that acks far more than it publishes is what ends an alarm, so it is let through."""
        self._postponed += count
        if self._postponed - count <= BOUNDS.postponed_settles < self._postponed:
            self._context.scheduler.soon(self.take_publishes)

    def keep_postponed_settles(self) -> None:
        """Before an end. The client acked on the strength of its parked publishes, so both take effect."""
        if self._postponed:
            self.take_publishes()

    def once_idle(self, callback: Callable[[], object]) -> None:
        """What a client sent before it closed is acted on first."""
        self._when_idle = callback if self.channels else None
        if not self._when_idle:
            callback()

    def packets(self) -> list[tuple[int, bytes]] | None:
        """All that is parked, with its channels. None if another worker could not go on from these."""
        found = [(channel, one.packet) for channel, waiting in self.channels.items() for one in waiting]
        packets = [(channel, packet) for channel, packet in found if packet is not None]
        return packets if len(packets) == len(found) and not self._when_idle else None

    def stop(self) -> None:
        """The connection is closing, and nothing parked matters."""
        self._is_stopped = True
        self.channels.clear()
        self._count(-self.size, -self.large_count)
        self.barrier.drop_all()
        self._held_by_alarm.clear()
