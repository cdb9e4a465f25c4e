"""A channel's publishes: checks, routing, returns, credit and confirms."""

import struct
from typing import TYPE_CHECKING, Final

from pamqp.commands import Basic

from broker.amqp import tables
from broker.amqp.errors import AccessRefused, PreconditionFailed, Unimplemented
from broker.amqp.properties import Properties
from broker.bounds import BOUNDS
from broker.capabilities import Capability
from broker.definitions import access
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.records import DELAYED_EXCHANGE, Exchange
from broker.front import interceptors, tracing
from broker.front.confirms import Confirms, Run
from broker.front.presenting import HEADER_FRAME_OVERHEAD, visible_properties
from broker.front.routes import Target, routing_keys
from broker.native import batch
from broker.native.batch import Batch, Envelope
from broker.native.route_counts import RouteCounts
from broker.queues.links import Counts
from broker.reports import DroppedReport, PublishCounters
from broker.routing.delay import delay_ms
from broker.scheduling import Future

if TYPE_CHECKING:
    from broker.front.channel import Channel
    from broker.front.context import FrontContext
    from broker.front.transaction import Transaction

# A message with any of these is looked at by itself, whatever is remembered of its route.
NEEDS_A_LOOK: Final = (
    batch.IMMEDIATE | batch.USER_ID | batch.MORE_KEYS | batch.DIRECT_REPLY | batch.ODD_EXPIRATION
)
_RETURN: Final = struct.pack(">IH", Basic.Return.index, 312) + tables.short_string(b"NO_ROUTE")


def checked_exchange(vhost: VhostCatalog, user: str, envelope: Envelope) -> tuple[Exchange, list[bytes]]:
    """The exchange and routing keys of a message that this user may publish."""
    if envelope.flags & batch.IMMEDIATE:
        raise Unimplemented("immediate=true")
    name = tables.to_text(envelope.exchange)
    access.require(vhost, user, "write", "exchange", name)
    exchange = vhost.exchange(name)
    if exchange.internal:
        raise AccessRefused(f"cannot publish to internal {exchange}")
    keys = routing_keys(envelope)
    if vhost.topic_permissions:
        for key in keys:
            access.require_topic(vhost, user, "write", exchange, tables.to_text(key))
    return exchange, keys


def check_properties(messages: Batch, context: "FrontContext", user: str, exchange: Exchange) -> Envelope:
    """Of the first message, which may be rewritten."""
    envelope = messages.envelope()
    properties, flags = Properties(envelope.properties), envelope.flags
    if flags & batch.USER_ID:
        _check_user_id(context.routes.catalog, user, tables.to_text(properties.values["user_id"]))
    if flags & batch.ODD_EXPIRATION:
        raise PreconditionFailed(
            f"invalid expiration '{tables.to_text(properties.values['expiration'])}': "
            "it must be a whole number of milliseconds"
        )
    if flags & batch.DIRECT_REPLY:
        raise PreconditionFailed("fast reply consumer does not exist")
    # BCC keys stay with a message, to route its dead letter. An older node would show them to consumers.
    if not flags & batch.BLIND_KEYS or context.host.context.capabilities.all_have(Capability.BLIND_KEYS):
        return envelope
    if exchange.type == DELAYED_EXCHANGE and delay_ms(properties.headers()):
        return envelope  # It is routed later.
    messages.rewrite(0, envelope.exchange, envelope.key, visible_properties(envelope))
    return messages.envelope()


def _check_user_id(catalog: Catalog, name: str, claimed: str) -> None:
    user = catalog.users.get(name)
    if claimed != name and not (user and "impersonator" in user.tags):
        raise PreconditionFailed(f"user_id property set to '{claimed}' but authenticated user was '{name}'")


class Publisher:
    __slots__ = (
        *("confirms", "counters", "transaction", "reply_address", "next_tag", "_channel", "_flow"),
        *("_routes", "_scope", "_runs_until_sample", "_unbilled_size", "_unbilled_targets"),
        *("_receipts_due", "_intercepts", "routes"),
    )

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._flow = channel.connection.flow
        self._routes = channel.context.routes
        self._scope = self._routes.scope(channel.vhost.name, channel.user)
        self.counters: PublishCounters = PublishCounters()
        self.routes: RouteCounts = RouteCounts(self._routes.cache.counts)
        self.confirms: Confirms | None = None
        self.transaction: Transaction | None = None
        self.reply_address: bytes | None = None
        self.next_tag = 1
        self._runs_until_sample = 1
        self._receipts_due = 0
        self._intercepts = interceptors.are_configured(channel.context.settings)
        self._unbilled_size = 0
        self._unbilled_targets: set[Target] = set()

    def select_confirms(self, first_tag: int = 1) -> None:
        if not self.confirms:
            channel, self.next_tag = self._channel, first_tag
            self.confirms = Confirms(
                channel.number,
                channel.write,
                channel.context.scheduler,
                self.counters,
                self.routes,
                first_tag,
            )

    def publish(self, messages: Batch, count: int, size: int) -> None:
        """Takes `count` from the front of `messages`, even if it raises."""
        if self.reply_address:
            size_max = self._channel.connection.frame_max - HEADER_FRAME_OVERHEAD
            messages.address_replies(count, self.reply_address, size_max)
        if self._intercepts:
            interceptors.intercept(self._channel.context, messages, count)
        first = self.next_tag
        placed = self._routes.cache.scatter(self._scope, messages, count, first, NEEDS_A_LOOK, self.routes)
        self.next_tag = first + placed
        if placed == count:
            return self._send(first, size)
        looked_at = messages.take(count - placed)
        try:
            self._place_all(looked_at)
        finally:
            self._send(first, size - looked_at.drop())
        return self._routes.trim()

    def _place_all(self, messages: Batch) -> None:
        cache = self._routes.cache
        while messages:
            self._place_one(messages)
            self.next_tag += 1
            self.next_tag += cache.scatter(
                self._scope, messages, batch.ALL, self.next_tag, NEEDS_A_LOOK, self.routes
            )

    def _place_one(self, messages: Batch) -> None:
        vhost, user, envelope = self._channel.vhost, self._channel.user, messages.envelope()
        exchange, keys = checked_exchange(vhost, user, envelope)
        if envelope.flags & batch.DIRECT_REPLY and self.reply_address:
            raise PreconditionFailed("the properties leave no room in a frame for the reply address")
        if envelope.flags & NEEDS_A_LOOK:
            envelope = check_properties(messages, self._channel.context, user, exchange)
        queues, remember = self._routes.route(vhost, exchange.name, envelope, keys)
        if vhost.record.tracing:
            tracing.trace_publish(tracing.Client.on(self._channel), messages, keys, queues)
        remember = remember and len(keys) == 1 and not vhost.record.tracing
        self._routes.place(self._scope, messages, self.next_tag, exchange, queues, remember, self.routes)

    def _send(self, first: int, size: int) -> None:
        """Empties the outboxes that this run filled."""
        targets, touched = self._routes.targets, self._routes.cache.take_touched()
        counters = self.counters
        counters.published += self.next_tag - first
        counters.size += size
        self._runs_until_sample -= 1
        if not self._runs_until_sample:
            self._sample(touched)
        run = None
        if self.confirms:
            run = self._charge(first, size, len(touched))
            if touched:
                self.confirms.runs.append(run)
        elif self.transaction:
            return self.transaction.hold(map(targets.__getitem__, touched), size)
        for number in touched:
            target = targets[number]
            if target.link:
                target.link.enqueue(target.queue_id, target.outbox, run)
                if not run:
                    self._unbilled_targets.add(target)
            else:
                self.return_or_drop(target.outbox)
                if run:
                    run.part_done(True)
        if not run:
            self._unbilled_size += size
            if self._unbilled_size > BOUNDS.billed_after_size:
                self.bill()
        return None

    def _sample(self, touched: list[int]) -> None:
        workers = {self._routes.targets[number].worker for number in touched}
        mover = self._channel.connection.mover
        self._runs_until_sample = mover.note_publish(workers.pop() if len(workers) == 1 else None)

    def _charge(self, first: int, size: int, parts: int) -> Run:
        if parts:
            self._receipts_due += 1
            self._flow.charge(size)
        return Run(first, self.next_tag, size, parts, self._on_done)

    def bill(self) -> None:
        """Asks for a receipt from every queue that got messages without one."""
        run = self._charge(self.next_tag, self._unbilled_size, len(self._unbilled_targets))
        for target in self._unbilled_targets:
            assert target.link
            target.link.enqueue(target.queue_id, target.outbox, run)
        self._unbilled_size = 0
        self._unbilled_targets.clear()

    def await_arrival(self) -> list[Future[Counts]]:
        """These resolve once the node's workers have all that it published. They wait for no disk."""
        workers = None if self._receipts_due else {target.worker for target in self._unbilled_targets}
        return self._routes.reach(workers)

    def _on_done(self, run: Run) -> None:
        self._receipts_due -= 1
        self._flow.refund(run.size)
        if self.confirms:
            self.confirms.note_done()

    def return_or_drop(self, unroutable: Batch) -> None:
        """Empties `unroutable`."""
        returned = Batch()
        unroutable.move_flagged(returned, batch.MANDATORY)
        if unroutable:
            self._note_dropped(unroutable)
            self.counters.dropped += len(unroutable)
            unroutable.drop()
        self.counters.returned += len(returned)
        self._channel.present(returned)
        for _ in range(len(returned)):
            self._channel.write_content(_RETURN, b"", returned)

    def _note_dropped(self, unroutable: Batch) -> None:
        """Kept by exchange, since the connection may be gone before anyone asks."""
        channel, envelope, dropped = self._channel, unroutable.envelope(), self._routes.dropped
        name = (channel.vhost.name, tables.to_text(envelope.exchange))
        count = len(unroutable) + (dropped[name].count if name in dropped else 0)
        dropped[name] = DroppedReport(*name, count, envelope.key, channel.connection.name, channel.user)
