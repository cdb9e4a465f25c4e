"""A channel's publishes: checks, routing, returns, credit and confirms."""

from collections.abc import Callable
from typing import Final, Protocol

from broker.access import needs
from broker.amqp import tables
from broker.amqp.errors import AccessRefused, PreconditionFailed, Unimplemented
from broker.amqp.properties import Properties
from broker.bounds import BOUNDS
from broker.capabilities import Capability
from broker.definitions.records import DELAYED_EXCHANGE, Exchange
from broker.front import interceptors, tracing
from broker.front.caller import Caller
from broker.front.confirms import Confirms, Run, Verdict
from broker.front.presenting import visible_properties
from broker.front.routes import Target, routing_keys
from broker.native import batch
from broker.native.batch import Batch, Envelope
from broker.native.route_counts import RouteCounts, Row
from broker.queues.links import QueueLink, Release
from broker.reports import DroppedReport, PublishCounters
from broker.routing.delay import delay_ms
from broker.scheduling import Future, all_done

UNCOMMITTED_SIZE_MAX: Final = 1 << 30
NEVER: Final = -1  # As a number of runs.
# A message with any of these is looked at by itself, whatever is remembered of its route.
NEEDS_A_LOOK: Final = batch.IMMEDIATE | batch.DIRECT_REPLY | batch.ODD_EXPIRATION
# Whether BCC keys may stay is asked once for each run that has any.
ENDS_A_PLAIN_RUN: Final = NEEDS_A_LOOK | batch.BLIND_KEYS


class PublishReplies(Protocol):
    """How a protocol answers publishes."""

    def confirmed(self, first: int, end: int, verdict: Verdict) -> None:
        """The publishes with the tags [first, end). Tags count from 1, and are answered in order."""

    def unroutable(self, messages: Batch) -> None:
        """Mandatory ones, before their confirms. Empties `messages`."""


def too_large(size: int, size_max: int) -> PreconditionFailed:
    return PreconditionFailed(f"message size {size} is larger than configured max size {size_max}")


def checked_exchange(caller: Caller, envelope: Envelope) -> tuple[Exchange, list[bytes]]:
    """The exchange and routing keys of a message that the caller may publish."""
    vhost, who = caller.vhost, caller.principal
    if envelope.flags & batch.IMMEDIATE:
        raise Unimplemented("immediate=true")
    name = tables.to_text(envelope.exchange)
    needs.to_publish(who, vhost, name)
    exchange = vhost.exchange(name)
    if exchange.internal:
        raise AccessRefused(f"cannot publish to internal {exchange}")
    keys = routing_keys(envelope)
    for key in keys if exchange.type == "topic" else ():
        who.require_topic(vhost, "write", exchange, tables.to_text(key))
    return exchange, keys


def _keeps_blind_keys(caller: Caller) -> bool:
    """They stay with a message, to route its dead letter. An older node would show them to consumers."""
    return caller.context.host.context.capabilities.all_have(Capability.BLIND_KEYS)


def _check_properties(caller: Caller, messages: Batch, exchange: Exchange) -> Envelope:
    """Of the first message, which may be rewritten."""
    envelope = messages.envelope()
    properties, flags = Properties(envelope.properties), envelope.flags
    if flags & batch.USER_ID:
        _check_user_id(caller, tables.to_text(properties.values["user_id"]))
    if flags & batch.ODD_EXPIRATION:
        raise PreconditionFailed(
            f"invalid expiration '{tables.to_text(properties.values['expiration'])}': "
            "it must be a whole number of milliseconds"
        )
    if flags & batch.DIRECT_REPLY:
        raise PreconditionFailed("fast reply consumer does not exist")
    if not flags & batch.BLIND_KEYS or _keeps_blind_keys(caller):
        return envelope
    if exchange.type == DELAYED_EXCHANGE and delay_ms(properties.headers()):
        return envelope  # It is routed later.
    messages.rewrite(0, envelope.exchange, envelope.key, visible_properties(envelope))
    return messages.envelope()


def _check_user_id(caller: Caller, claimed: str) -> None:
    name = caller.principal.name
    if claimed != name and "impersonator" not in caller.principal.tags:
        raise PreconditionFailed(f"user_id property set to '{claimed}' but authenticated user was '{name}'")


class Uncommitted:
    """What a transaction has published."""

    def __init__(self) -> None:
        self.by_queue_id: dict[int, tuple[Target, Batch]] = {}
        self.count = self.size = 0

    def add(self, targets: list[Target], count: int, size: int) -> None:
        for target in targets:
            if target.queue_id not in self.by_queue_id:
                self.by_queue_id[target.queue_id] = (target, Batch())
            target.outbox.move_to(self.by_queue_id[target.queue_id][1])
        self.count += count
        self.size += size
        if self.size > UNCOMMITTED_SIZE_MAX:
            raise PreconditionFailed(
                f"the transaction holds more than {UNCOMMITTED_SIZE_MAX} bytes of messages"
            )


class Publisher:
    __slots__ = (
        *("confirms", "counters", "uncommitted", "reply_address", "next_tag", "routes"),
        *("_caller", "_channel", "_replies", "_flow", "_routes", "_scope", "_intercepts"),
        *("_on_sample", "_runs_until_sample", "_unbilled_size", "_unbilled_targets", "_receipts_due"),
        "_owing_links",
    )

    def __init__(self, caller: Caller, channel: int, replies: PublishReplies) -> None:
        self._caller, self._channel, self._replies, self._flow = caller, channel, replies, caller.flow
        self._routes = caller.context.routes
        self._scope = self._routes.scope(caller.vhost.name, caller.principal.rights_id)
        self.counters: PublishCounters = PublishCounters()
        self.routes: RouteCounts = RouteCounts(self._routes.cache.counts)
        self.confirms: Confirms | None = None
        self.uncommitted: Uncommitted | None = None  # In a transaction.
        self.reply_address: bytes | None = None
        self.next_tag = 1
        self._on_sample: Callable[[int | None], int] | None = None
        self._runs_until_sample = NEVER
        self._receipts_due = 0
        self._owing_links: set[QueueLink] = set()  # Those that a receipt may be due from.
        self._intercepts = interceptors.are_configured(caller.context.settings)
        self._unbilled_size = 0
        self._unbilled_targets: set[Target] = set()

    def go_on_from(self, counters: PublishCounters, routes: list[Row]) -> None:
        """Where a publisher in another worker stopped."""
        self.counters = counters
        self.routes.add(routes)

    def sample_runs(self, on_sample: Callable[[int | None], int]) -> None:
        """It is told the worker that owns all queues of a run, or None, and gives the runs until the next."""
        self._on_sample, self._runs_until_sample = on_sample, 1

    def set_reply_address(self, address: bytes | None) -> None:
        self.reply_address = address

    def select_confirms(self, first_tag: int = 1) -> None:
        if not self.confirms:
            self.next_tag = first_tag
            tell, scheduler = self._replies.confirmed, self._caller.context.scheduler
            self.confirms = Confirms(tell, scheduler, self.counters, self.routes, self.next_tag)

    def begin_transaction(self) -> None:
        """Drops what the last one holds."""
        self.uncommitted = Uncommitted()

    def publish(self, messages: Batch, count: int, size: int) -> None:
        """Takes `count` from the front of `messages`, even if it raises."""
        if self.reply_address:
            messages.address_replies(count, self.reply_address, self._caller.properties_size_max)
        if self._intercepts:
            interceptors.intercept(self._caller.context, messages, count)
        first = self.next_tag
        placed = self._routes.cache.scatter(
            self._scope, messages, count, first, ENDS_A_PLAIN_RUN, self.routes
        )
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
        stops = NEEDS_A_LOOK if _keeps_blind_keys(self._caller) else ENDS_A_PLAIN_RUN
        while messages:
            self.next_tag += cache.scatter(
                self._scope, messages, batch.ALL, self.next_tag, stops, self.routes
            )
            if messages:
                self._place_one(messages, stops)
                self.next_tag += 1

    def _place_one(self, messages: Batch, stops: int) -> None:
        caller, vhost, envelope = self._caller, self._caller.vhost, messages.envelope()
        exchange, keys = checked_exchange(caller, envelope)
        is_ordinary = not envelope.flags & stops
        if envelope.flags & batch.DIRECT_REPLY and self.reply_address:
            raise PreconditionFailed("the properties leave no room in a frame for the reply address")
        if envelope.flags & (ENDS_A_PLAIN_RUN | batch.USER_ID):
            envelope = _check_properties(caller, messages, exchange)
        queues, remember = self._routes.route(vhost, exchange.name, envelope, keys)
        if vhost.record.tracing:
            tracing.trace_publish(caller, self._channel, messages, keys, queues)
        checks_key = exchange.type == "topic" and caller.principal.limits_topics(vhost, exchange.name)
        self._routes.place(
            self._scope,
            messages,
            self.next_tag,
            exchange,
            queues,
            remember and is_ordinary,
            self.routes,
            checks_key,
        )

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
        elif self.uncommitted:
            return self.uncommitted.add([targets[number] for number in touched], self.next_tag - first, size)
        for number in touched:
            target = targets[number]
            if target.link:
                if run:
                    self._owing_links.add(target.link)
                else:
                    self._unbilled_targets.add(target)
                target.link.enqueue(target.queue_id, target.outbox, run)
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
        assert self._on_sample
        self._runs_until_sample = self._on_sample(workers.pop() if len(workers) == 1 else None)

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
            self._owing_links.add(target.link)
            target.link.enqueue(target.queue_id, target.outbox, run)
        self._unbilled_size = 0
        self._unbilled_targets.clear()

    def await_arrival(self) -> Future[None]:
        """Resolves once its queues, on whatever node, have all that it published. It waits for no disk."""
        links = self._owing_links.union(filter(None, (target.link for target in self._unbilled_targets)))
        return all_done([link.request(Release([])) for link in links])  # Links keep order.

    def _on_done(self, run: Run) -> None:
        self._receipts_due -= 1
        if not self._receipts_due:
            self._owing_links.clear()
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
        if returned:
            self.counters.returned += len(returned)
            self._replies.unroutable(returned)

    def _note_dropped(self, unroutable: Batch) -> None:
        """Kept by exchange, since the connection may be gone before anyone asks."""
        caller, envelope, dropped = self._caller, unroutable.envelope(), self._routes.dropped
        name = (caller.vhost.name, tables.to_text(envelope.exchange))
        count = len(unroutable) + (dropped[name].count if name in dropped else 0)
        dropped[name] = DroppedReport(*name, count, envelope.key, caller.name, caller.principal.name)
