"""What a transactional channel has published and settled since its last commit."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from broker.amqp.errors import PreconditionFailed
from broker.capabilities import Capability
from broker.definitions.records import Queue
from broker.front.confirms import Run
from broker.front.ledger import Held
from broker.front.routes import Target
from broker.native.batch import Batch
from broker.native.client import REQUEUE
from broker.queues import links
from broker.queues.links import MovingLink, QueueGone
from broker.scheduling import Future, resolved

if TYPE_CHECKING:
    from broker.front.channel import Channel

SIZE_MAX: Final = 1 << 30


class Transaction:
    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._published: dict[int, tuple[Target, Batch]] = {}  # By queue id.
        self.size = 0
        self._published_before = channel.publisher.counters.published
        self.settled: list[tuple[Held, int]] = []  # With the outcome.

    @property
    def uncommitted(self) -> int:
        return self._channel.publisher.counters.published - self._published_before

    def hold(self, targets: Iterable[Target], size: int) -> None:
        for target in targets:
            if target.queue_id not in self._published:
                self._published[target.queue_id] = (target, Batch())
            target.outbox.move_to(self._published[target.queue_id][1])
        self.size += size
        if self.size > SIZE_MAX:
            raise PreconditionFailed(f"the transaction holds more than {SIZE_MAX} bytes of messages")

    def _clear(self) -> tuple[list[tuple[Target, Batch]], list[tuple[Held, int]]]:
        taken = list(self._published.values()), self.settled
        self._published, self.settled, self.size = {}, [], 0
        self._published_before = self._channel.publisher.counters.published
        return taken

    def roll_back(self) -> None:
        for held, _ in self._clear()[1]:
            self._channel.ledger.put_back(held)

    async def commit(self) -> None:
        earlier = self._channel.connection.flow.barrier.earlier() if self.settled else None
        if earlier and not await self._channel.wait(earlier):
            raise PreconditionFailed("a publish on another channel, from before this commit, was refused")
        holds_leader = self._channel.context.host.context.capabilities.all_have(Capability.HELD_LEADERS)
        begun: dict[MovingLink, int] = {}
        try:
            for link, (queue, deliveries) in self._deliveries_that_can_move().items():
                if (token := await link.begin_commit(deliveries, holds_leader=holds_leader)) is None:
                    raise PreconditionFailed(
                        f"{queue} changed its leader and takes its deliveries back, so nothing was committed"
                    )
                begun[link] = token
                await self._channel.wait(resolved(None))  # It may have closed meanwhile.
            await self._apply()
        finally:
            stayed = [link.end_commit(token, holds_leader=holds_leader) for link, token in begun.items()]
        if not all(stayed):
            raise PreconditionFailed("partial tx completion")

    def _deliveries_that_can_move(self) -> dict[MovingLink, tuple[Queue, list[tuple[int, int]]]]:
        """A change of leader does to a message what a requeue would."""
        found: dict[MovingLink, tuple[Queue, list[tuple[int, int]]]] = {}
        for held, outcome in self.settled:
            subscription = held.subscription
            if outcome != REQUEUE and isinstance(link := subscription.link, MovingLink):
                _, deliveries = found.setdefault(link, (subscription.queue, []))
                deliveries.append((subscription.id, held.first + held.offset))
        return found

    async def _apply(self) -> None:
        published, settled = list(self._published.values()), self.settled
        finished: Future[Run] = Future()
        run = Run(0, 0, 0, len(published) + 1, finished.resolve)
        for target, messages in published:
            if target.link:
                target.link.enqueue(target.queue_id, messages, run)
            else:
                self._channel.publisher.return_or_drop(messages)
                run.part_done(True)
        run.part_done(True)
        # Publishes first: a crash between the two then repeats a message and does not lose one.
        await self._channel.wait(finished)
        if not run.safe or run.refused_tags:
            raise PreconditionFailed("partial tx completion")
        self._clear()
        for held, outcome in settled:
            self._channel.consumers.settle(held, outcome)
        queues = {held.subscription.queue.id: held.subscription.link for held, _ in settled}
        for synced in [link.request(links.Sync(queue_id)) for queue_id, link in queues.items()]:
            try:
                await self._channel.wait(synced)
            except QueueGone:
                continue
