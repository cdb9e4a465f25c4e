"""The exchange and queue methods of a channel.

What changes nothing is answered from this worker's catalog. The rest goes to the registry.
"""

import secrets
from typing import TYPE_CHECKING, Any, Final

from pamqp import commands
from pamqp.base import Frame as Method

from broker.amqp import tables
from broker.amqp.errors import NotFound, missing
from broker.definitions import access, requests, topology
from broker.definitions.records import Binding, Exchange, Queue
from broker.queues import links
from broker.queues.links import Counts, QueueGone
from broker.routing.replies import REPLY_TO, find_reply_queue

if TYPE_CHECKING:
    from broker.front.channel import Channel

COUNT_MAX: Final = 2**32 - 1


def _stripped(name: str) -> str:
    """RabbitMQ drops line ends from the names that are declared, bound and deleted."""
    return name.replace("\n", "").replace("\r", "")


def _reply(channel: "Channel", method: Any, answer: type[Method], **fields: Any) -> None:
    if not getattr(method, "nowait", False):
        channel.send(answer, **fields)


async def on_exchange_declare(channel: "Channel", method: commands.Exchange.Declare) -> None:
    vhost, name = channel.vhost, _stripped(method.exchange)
    topology.refuse_default_exchange(name)
    if method.passive:
        access.require_any(vhost, channel.user, "exchange", name)
        vhost.exchange(name)
    else:
        flags = (method.durable, method.auto_delete, method.internal)
        wanted = Exchange(vhost.name, name, method.exchange_type, *flags, channel.arguments(method))
        topology.check_exchange(wanted, vhost)
        channel.require("configure", "exchange", name)
        if existing := vhost.exchanges.get(name):
            topology.require_equivalent_exchange(existing, wanted)
        else:
            if alternate := tables.decode(wanted.arguments).get("alternate-exchange"):
                channel.require("read", "exchange", name)
                channel.require("write", "exchange", alternate.value)
            await channel.amend(requests.DeclareExchange(wanted))
    _reply(channel, method, commands.Exchange.DeclareOk)


async def on_exchange_delete(channel: "Channel", method: commands.Exchange.Delete) -> None:
    name = _stripped(method.exchange)
    topology.refuse_default_exchange(name)
    channel.require("configure", "exchange", name)
    await channel.amend(requests.DeleteExchange(channel.vhost.name, name, method.if_unused))
    _reply(channel, method, commands.Exchange.DeleteOk)


async def on_exchange_binding(
    channel: "Channel", method: commands.Exchange.Bind | commands.Exchange.Unbind
) -> None:
    source, destination = _stripped(method.source), _stripped(method.destination)
    key, arguments = tables.to_bytes(method.routing_key), channel.arguments(method)
    binding = Binding(channel.vhost.name, source, "exchange", destination, key, arguments)
    bound = isinstance(method, commands.Exchange.Bind)
    await _set_binding(channel, binding, bound)
    _reply(channel, method, commands.Exchange.BindOk if bound else commands.Exchange.UnbindOk)


async def on_queue_binding(channel: "Channel", method: commands.Queue.Bind | commands.Queue.Unbind) -> None:
    name = channel.queue_name(_stripped(method.queue))
    key = tables.to_bytes(method.routing_key if method.queue or method.routing_key else name)
    source = _stripped(method.exchange)
    binding = Binding(channel.vhost.name, source, "queue", name, key, channel.arguments(method))
    bound = isinstance(method, commands.Queue.Bind)
    await _set_binding(channel, binding, bound)
    _reply(channel, method, commands.Queue.BindOk if bound else commands.Queue.UnbindOk)


async def _set_binding(channel: "Channel", binding: Binding, bound: bool) -> None:
    vhost, connection = channel.vhost, channel.connection.id
    channel.require("write", binding.destination_type, binding.destination)
    topology.refuse_default_exchange(binding.source, binding.destination)
    channel.require("read", "exchange", binding.source)
    if source := vhost.exchanges.get(binding.source):
        access.require_topic(vhost, channel.user, "read", source, tables.to_text(binding.routing_key))
    # Even a binding that is here already may not be in force in every other worker yet.
    await channel.amend((requests.Bind if bound else requests.Unbind)(binding, connection))


async def on_queue_declare(channel: "Channel", method: commands.Queue.Declare) -> None:
    name = _stripped(method.queue)
    if name == REPLY_TO:  # Libraries declare every queue that they consume from.
        counts = Counts(0, 1)
    elif reply_queue := find_reply_queue(channel.vhost.record, name):
        if reply_queue.owner not in channel.context.routes.links:
            raise missing("queue", name, channel.vhost.name)
        counts = await channel.ask(reply_queue, links.Count(reply_queue.id))
    elif method.passive:
        name = channel.queue_name(name)
        access.require_any(channel.vhost, channel.user, "queue", name)
        queue = channel.vhost.queue(name)
        topology.require_exclusive_access(queue, channel.connection.id)
        counts = await channel.ask(queue, links.Count(queue.id))
    else:
        generated = topology.GENERATED_PREFIX + secrets.token_urlsafe(16) if not name else None
        name, counts = generated or name, await _declare_queue(channel, method, generated or name)
        channel.context.counters.queues_declared += 1
    channel.last_queue = name
    _reply(
        channel,
        method,
        commands.Queue.DeclareOk,
        queue=name,
        message_count=min(counts.messages, COUNT_MAX),
        consumer_count=counts.consumers,
    )


async def _declare_queue(channel: "Channel", method: commands.Queue.Declare, name: str) -> Counts:
    vhost, context, connection = channel.vhost, channel.context, channel.connection
    if name == _stripped(method.queue):
        topology.refuse_reserved_name("queue", name)
    channel.require("configure", "queue", name)
    wanted = Queue(
        vhost.name,
        name,
        durable=method.durable,
        auto_delete=method.auto_delete,
        exclusive_to=connection.id if method.exclusive else 0,
        arguments=channel.arguments(method),
        owner=context.worker if method.exclusive or not method.queue else None,
    )
    wanted = topology.with_queue_type(vhost, wanted, context.settings.default_queue_type)
    while True:
        if not (existing := vhost.queues.get(name)):
            if dead_letter_exchange := tables.decode(wanted.arguments).get("x-dead-letter-exchange"):
                channel.require("read", "queue", name)
                channel.require("write", "exchange", dead_letter_exchange.value)
            connection.owns_queues |= method.exclusive
            await channel.amend(requests.DeclareQueue(wanted))
            if not (existing := vhost.queues.get(name)) or existing.id == wanted.id:
                return Counts()
        relaxed = context.settings.quorum_relaxed_checks_on_redeclaration
        topology.require_equivalent_queue(existing, wanted, relaxed=relaxed)
        try:
            return await channel.wait(context.routes.link_to(existing).request(links.Count(existing.id)))
        except QueueGone:
            # Its removal is on its way to this worker, and anything we ask of the registry follows it.
            await channel.amend(requests.DeleteQueue(existing.id))


async def on_queue_delete(channel: "Channel", method: commands.Queue.Delete) -> None:
    name = channel.queue_name(_stripped(method.queue))
    with channel.consumers.cancels_held_back():
        try:
            queue = channel.find_queue(name, "configure")
            counts = await channel.ask(queue, links.Delete(queue.id, method.if_unused, method.if_empty))
        except NotFound:
            counts = Counts()
        _reply(channel, method, commands.Queue.DeleteOk, message_count=min(counts.messages, COUNT_MAX))


async def on_queue_purge(channel: "Channel", method: commands.Queue.Purge) -> None:
    queue = channel.find_queue(method.queue, "read")
    counts = await channel.ask(queue, links.Purge(queue.id))
    _reply(channel, method, commands.Queue.PurgeOk, message_count=min(counts.messages, COUNT_MAX))
