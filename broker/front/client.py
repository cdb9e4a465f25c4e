"""All that a client can do, for any protocol and for the HTTP API. Refusals are AmqpErrors.

A declare that changes nothing is answered from this worker's catalog. The rest goes to the registry.
"""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from broker.access import needs
from broker.amqp.errors import AmqpError, NotFound, missing
from broker.definitions import requests, topology
from broker.definitions.records import Binding, Exchange, Queue
from broker.front.caller import Caller
from broker.front.channel import Channel
from broker.front.publishing import PublishReplies
from broker.queues import links
from broker.queues.links import Counts, QueueGone
from broker.routing.replies import REPLY_TO, find_reply_queue
from broker.scheduling import spawn

log = logging.getLogger("leveret.connection")


@dataclass(slots=True, eq=False, repr=False)
class Client(Caller):
    channels: dict[int, Channel] = field(default_factory=dict, init=False)
    _owns_queues: bool = field(default=False, init=False)

    @property
    def holds_nothing(self) -> bool:
        return not self._owns_queues and all(one.holds_nothing for one in self.channels.values())

    @property
    def uncommitted_size(self) -> int:
        return sum(held.size for one in self.channels.values() if (held := one.publisher.uncommitted))

    async def _amend(self, amendment: requests.Amendment) -> None:
        await self.wait(self.context.amend(amendment))

    # Channels

    def open_channel(
        self, number: int, replies: PublishReplies, on_error: Callable[[AmqpError], None]
    ) -> Channel:
        """Number 0 is for one request, and is not counted."""
        channel = self.channels[number] = Channel(self, number, replies, on_error)
        return channel

    def forget_channel(self, number: int) -> None:
        """It is released."""
        if channel := self.channels.pop(number, None):
            self.context.counters.channels_closed += bool(number)
            self.context.past_publishes.add(channel.publisher.counters)

    def recheck_permissions(self) -> None:
        for channel in self.channels.values():
            channel.consumers.recheck_permissions()

    async def release(self) -> None:
        """Lets go of channels and exclusive queues. Returns once other clients can see that."""
        self.released = True
        finishing = [spawn(channel.finish()) for channel in self.channels.values()]
        for number in list(self.channels):
            self.forget_channel(number)
        if self._owns_queues:
            finishing.append(self.context.amend(requests.DeleteExclusiveQueues(self.id)))
        for finished in finishing:
            try:
                await finished
            except AmqpError as error:
                log.warning("the exclusive queues of %s could not be deleted: %s", self, error)

    # Exchanges and bindings

    def look_up_exchange(self, name: str) -> None:
        topology.refuse_default_exchange(name)
        needs.to_look_up(self.principal, self.vhost, "exchange", name)
        self.vhost.exchange(name)

    async def declare_exchange(self, wanted: Exchange) -> bool:
        """Returns whether it is new."""
        topology.refuse_default_exchange(wanted.name)
        topology.check_exchange(wanted, self.vhost)
        needs.to_declare(self.principal, self.vhost, wanted)
        if existing := self.vhost.exchanges.get(wanted.name):
            topology.require_equivalent_exchange(existing, wanted)
        else:
            await self._amend(requests.DeclareExchange(wanted))
        return not existing

    async def delete_exchange(self, name: str, *, if_unused: bool = False) -> None:
        topology.refuse_default_exchange(name)
        needs.to_delete(self.principal, self.vhost, "exchange", name)
        await self._amend(requests.DeleteExchange(self.vhost.name, name, if_unused))

    async def bind(self, binding: Binding) -> None:
        needs.to_bind(self.principal, self.vhost, binding)
        # Even a binding that is here already may not be in force in every other worker yet.
        await self._amend(requests.Bind(binding, self.id))

    async def unbind(self, binding: Binding) -> None:
        needs.to_bind(self.principal, self.vhost, binding)
        await self._amend(requests.Unbind(binding, self.id))

    # Queues

    async def look_up_queue(self, name: str) -> Counts:
        if name == REPLY_TO:
            return Counts(0, 1)
        if not (queue := find_reply_queue(self.vhost.record, name)):
            needs.to_look_up(self.principal, self.vhost, "queue", name)
            queue = self.unlocked_queue(name)
        elif queue.owner not in self.context.routes.links:
            raise missing("queue", name, self.vhost.name)
        return await self.ask(queue, links.Count(queue.id))

    async def declare_queue(self, wanted: Queue) -> tuple[str, Counts]:
        """One without a name is given one. An exclusive one has this client's id in `exclusive_to`."""
        # Libraries declare every queue that they consume from.
        if wanted.name == REPLY_TO or find_reply_queue(self.vhost.record, wanted.name):
            return wanted.name, await self.look_up_queue(wanted.name)
        while True:
            # The owner of an exclusive one may have died with its node. Then this waits until it is gone.
            other = self.vhost.queues.get(wanted.name)
            if other and other.exclusive_to and self.context.routes.worker_of(other) is None:
                await self._count(other)
            queue, is_new = await self.ensure_queue(wanted)
            if counts := Counts() if is_new else await self._count(queue):
                self.context.counters.queues_declared += 1
                return queue.name, counts

    async def _count(self, queue: Queue) -> Counts | None:
        """None if it is gone, here too."""
        try:
            return await self.wait(self.context.routes.link_to(queue).request(links.Count(queue.id)))
        except QueueGone:
            # Its removal is on its way to this worker, and anything we ask of the registry follows it.
            await self._amend(requests.DeleteQueue(queue.id))
            return None

    async def ensure_queue(self, wanted: Queue) -> tuple[Queue, bool]:
        """Returns it, and whether it is new. It asks the queue nothing, and so waits for no stalled one."""
        vhost, settings = self.vhost, self.context.settings
        topology.refuse_reserved_name("queue", wanted.name)
        if wanted.exclusive_to or not wanted.name:
            name = wanted.name or topology.GENERATED_PREFIX + secrets.token_urlsafe(16)
            wanted = replace(wanted, name=name, owner=self.context.worker)
        needs.to_declare(self.principal, vhost, wanted)
        wanted = topology.with_queue_type(vhost, wanted, settings.default_queue_type)
        if not (existing := vhost.queues.get(wanted.name)):
            self._owns_queues |= bool(wanted.exclusive_to)
            await self._amend(requests.DeclareQueue(wanted))
            if not (existing := vhost.queues.get(wanted.name)) or existing.id == wanted.id:
                return wanted, True
        relaxed = settings.quorum_relaxed_checks_on_redeclaration
        topology.require_equivalent_queue(existing, wanted, relaxed=relaxed)
        return existing, False

    async def delete_queue(self, name: str, *, if_unused: bool = False, if_empty: bool = False) -> int:
        """Returns how many messages were ready. One that is not there counts as deleted."""
        needs.to_delete(self.principal, self.vhost, "queue", name)
        try:
            queue = self.unlocked_queue(name)
            return (await self.ask(queue, links.Delete(queue.id, if_unused, if_empty))).messages
        except NotFound:
            return 0

    async def purge_queue(self, name: str) -> int:
        queue = self.readable_queue(name)
        return (await self.ask(queue, links.Purge(queue.id))).messages
