"""One ordered line of a client's publishes and deliveries. A protocol without channels opens one."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

from broker.amqp.errors import AmqpError, PreconditionFailed
from broker.front import transaction
from broker.front.caller import Caller
from broker.front.consuming import Consumers
from broker.front.publishing import Publisher, PublishReplies
from broker.native.route_counts import Row
from broker.reports import DeliveryCounters, PublishCounters
from broker.scheduling import Future

log = logging.getLogger("leveret.channel")


class ChannelState(msgspec.Struct, array_like=True):
    """Of one that holds nothing, for another worker."""

    next_confirm_tag: int | None
    publishes: PublishCounters
    routes: list[Row]
    prefetch: int
    shared_prefetch: int
    deliveries: DeliveryCounters
    by_queue: dict[int, DeliveryCounters]


class Channel:
    __slots__ = ("_releases", "consumers", "number", "publisher")

    def __init__(
        self, caller: Caller, number: int, replies: PublishReplies, on_error: Callable[[AmqpError], None]
    ) -> None:
        """`on_error` is for a refusal that no call of the client's has caused, such as a time-out."""
        self.number = number
        self.publisher = Publisher(caller, number, replies)
        self.consumers = Consumers(caller, number, on_error, self.publisher.set_reply_address)
        self._releases: list[Future[Any]] = []

    # Modes

    @property
    def is_transactional(self) -> bool:
        return self.publisher.uncommitted is not None

    def select_confirms(self) -> None:
        if self.is_transactional:
            raise PreconditionFailed("cannot switch from tx to confirm mode")
        self.publisher.select_confirms()

    def select_transactions(self) -> None:
        if self.publisher.confirms:
            raise PreconditionFailed("cannot switch from confirm to tx mode")
        if not self.is_transactional:
            self.publisher.begin_transaction()
            self.consumers.begin_transaction()

    def _require_transactional(self) -> None:
        if not self.is_transactional:
            raise PreconditionFailed("channel is not transactional")

    async def commit(self) -> None:
        self._require_transactional()
        await transaction.commit(self.publisher, self.consumers)

    def roll_back(self) -> None:
        self._require_transactional()
        self.publisher.begin_transaction()
        self.consumers.roll_back()

    # Moving

    @property
    def holds_nothing(self) -> bool:
        consumers = self.consumers
        return not (
            self.released or consumers.by_tag or consumers.ledger.next_tag > 1 or self.is_transactional
        )

    def describe(self) -> ChannelState:
        publisher, consumers = self.publisher, self.consumers
        return ChannelState(
            publisher.next_tag if publisher.confirms else None,
            publisher.counters,
            publisher.routes.rows(),
            consumers.prefetch,
            consumers.shared_prefetch,
            consumers.counters,
            consumers.by_queue,
        )

    def go_on_from(self, state: ChannelState) -> None:
        self.publisher.go_on_from(state.publishes, state.routes)
        self.consumers.go_on_from(state.prefetch, state.shared_prefetch, state.deliveries, state.by_queue)
        if state.next_confirm_tag:
            self.publisher.select_confirms(state.next_confirm_tag)

    # Closing

    @property
    def released(self) -> bool:
        """It holds nothing and is sent nothing, and only the closing is left."""
        return self.consumers.released

    def release(self) -> list[Future[Any]]:
        if not self.released:
            if self.publisher.confirms:
                self.publisher.confirms.flush()
            if self.is_transactional:
                self.publisher.begin_transaction()
            self._releases = [*self.consumers.release(), self.publisher.await_arrival()]
        return self._releases

    async def finish(self) -> None:
        """Returns once its queues have what it published, and have taken back what it held."""
        for released in self.release():
            try:
                await released
            except AmqpError as error:
                log.warning("an auto-delete queue could not be deleted: %s", error)
