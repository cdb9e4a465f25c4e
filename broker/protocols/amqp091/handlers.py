"""Turns each method of an open channel into a call on its client, and the result into its answer."""

import secrets
from collections.abc import Callable, Coroutine
from typing import Any, Final

from pamqp import commands
from pamqp.base import Frame as Method
from pamqp.commands import Basic, Confirm, Tx

from broker.amqp import methods, tables
from broker.amqp.errors import CommandInvalid, Unimplemented
from broker.definitions.records import Binding, Exchange, Queue
from broker.front.subscription import ConsumeOptions
from broker.protocols.amqp091.channel import COUNT_MAX, AmqpChannel, AmqpOutlet
from broker.protocols.amqp091.handshake import LIVE_PREFETCH
from broker.scheduling import Future

Handling = Coroutine[Future[Any], None, None]


def handle(channel: AmqpChannel, method: Method) -> Handling:
    if handler := _HANDLERS.get(type(method)):
        return handler(channel, method)
    raise CommandInvalid(f"unexpected method '{methods.label(method)}' on channel {channel.number}")


def _reply(channel: AmqpChannel, method: Any, answer: type[Method], **fields: Any) -> None:
    if not getattr(method, "nowait", False):
        channel.send(answer, **fields)


def _stripped(name: str) -> str:
    """RabbitMQ drops line ends from the names that are declared, bound and deleted."""
    return name.replace("\n", "").replace("\r", "")


def _arguments(method: Any) -> bytes:
    """The codec leaves a table as bytes, whatever pamqp's annotations say."""
    encoded: bytes = method.arguments
    return encoded


# Exchanges and bindings


async def _declare_exchange(channel: AmqpChannel, method: commands.Exchange.Declare) -> None:
    client, name = channel.client, _stripped(method.exchange)
    if method.passive:
        client.look_up_exchange(name)
    else:
        flags = (method.durable, method.auto_delete, method.internal)
        await client.declare_exchange(
            Exchange(client.vhost.name, name, method.exchange_type, *flags, _arguments(method))
        )
    _reply(channel, method, commands.Exchange.DeclareOk)


async def _delete_exchange(channel: AmqpChannel, method: commands.Exchange.Delete) -> None:
    await channel.client.delete_exchange(_stripped(method.exchange), if_unused=method.if_unused)
    _reply(channel, method, commands.Exchange.DeleteOk)


async def _bind_exchange(
    channel: AmqpChannel, method: commands.Exchange.Bind | commands.Exchange.Unbind
) -> None:
    client, is_bind = channel.client, isinstance(method, commands.Exchange.Bind)
    source, destination = _stripped(method.source), _stripped(method.destination)
    key = tables.to_bytes(method.routing_key)
    binding = Binding(client.vhost.name, source, "exchange", destination, key, _arguments(method))
    await (client.bind if is_bind else client.unbind)(binding)
    _reply(channel, method, commands.Exchange.BindOk if is_bind else commands.Exchange.UnbindOk)


async def _bind_queue(channel: AmqpChannel, method: commands.Queue.Bind | commands.Queue.Unbind) -> None:
    client, is_bind = channel.client, isinstance(method, commands.Queue.Bind)
    name = channel.queue_name(_stripped(method.queue))
    key = tables.to_bytes(method.routing_key if method.queue or method.routing_key else name)
    binding = Binding(client.vhost.name, _stripped(method.exchange), "queue", name, key, _arguments(method))
    await (client.bind if is_bind else client.unbind)(binding)
    _reply(channel, method, commands.Queue.BindOk if is_bind else commands.Queue.UnbindOk)


# Queues


async def _declare_queue(channel: AmqpChannel, method: commands.Queue.Declare) -> None:
    client, name = channel.client, _stripped(method.queue)
    if method.passive:
        counts = await client.look_up_queue(name := channel.queue_name(name))
    else:
        wanted = Queue(
            client.vhost.name,
            name,
            durable=method.durable,
            auto_delete=method.auto_delete,
            exclusive_to=client.id if method.exclusive else 0,
            arguments=_arguments(method),
        )
        name, counts = await client.declare_queue(wanted)
    channel.note_declared(name)
    fields = {"message_count": min(counts.messages, COUNT_MAX), "consumer_count": counts.consumers}
    _reply(channel, method, commands.Queue.DeclareOk, queue=name, **fields)


async def _delete_queue(channel: AmqpChannel, method: commands.Queue.Delete) -> None:
    name = channel.queue_name(_stripped(method.queue))
    with channel.cancels_held_back():
        count = await channel.client.delete_queue(name, if_unused=method.if_unused, if_empty=method.if_empty)
        _reply(channel, method, commands.Queue.DeleteOk, message_count=min(count, COUNT_MAX))


async def _purge_queue(channel: AmqpChannel, method: commands.Queue.Purge) -> None:
    count = await channel.client.purge_queue(channel.queue_name(method.queue))
    _reply(channel, method, commands.Queue.PurgeOk, message_count=min(count, COUNT_MAX))


# Consuming


async def _qos(channel: AmqpChannel, method: Basic.Qos) -> None:
    if method.prefetch_size:
        raise Unimplemented(f"prefetch_size!=0 ({method.prefetch_size})")
    await channel.consumers.set_prefetch(
        method.prefetch_count,
        is_shared=method.global_,
        for_running=LIVE_PREFETCH in channel.terms.capabilities,
    )
    channel.send(Basic.QosOk)


async def _consume(channel: AmqpChannel, method: Basic.Consume) -> None:
    tag = tables.to_bytes(method.consumer_tag) or b"amq.ctag-" + secrets.token_urlsafe(16).encode()
    options = ConsumeOptions(tag, method.no_ack, method.exclusive, _arguments(method))
    await channel.consumers.subscribe(channel.queue_name(method.queue), options, AmqpOutlet(channel, tag))
    _reply(channel, method, Basic.ConsumeOk, consumer_tag=tables.to_text(tag))


async def _cancel(channel: AmqpChannel, method: Basic.Cancel) -> None:
    await channel.consumers.cancel(tables.to_bytes(method.consumer_tag or ""))
    _reply(channel, method, Basic.CancelOk, consumer_tag=method.consumer_tag)


async def _get(channel: AmqpChannel, method: Basic.Get) -> None:
    if got := await channel.consumers.get(channel.queue_name(method.queue), no_ack=method.no_ack):
        channel.send_got(got)
    else:
        channel.send(Basic.GetEmpty)


async def _recover(channel: AmqpChannel, method: Basic.Recover | Basic.RecoverAsync) -> None:
    if not method.requeue:
        raise Unimplemented("requeue=false")
    channel.consumers.requeue_all()
    if isinstance(method, Basic.Recover):
        channel.send(Basic.RecoverOk)


# Modes


async def _flow(channel: AmqpChannel, method: commands.Channel.Flow) -> None:
    if not method.active:
        raise Unimplemented("active=false")
    channel.send(commands.Channel.FlowOk, active=True)


async def _select_confirms(channel: AmqpChannel, method: Confirm.Select) -> None:
    channel.front.select_confirms()
    _reply(channel, method, Confirm.SelectOk)


async def _select_transactions(channel: AmqpChannel, _: Tx.Select) -> None:
    channel.front.select_transactions()
    channel.send(Tx.SelectOk)


async def _commit(channel: AmqpChannel, _: Tx.Commit) -> None:
    await channel.front.commit()
    channel.send(Tx.CommitOk)


async def _roll_back(channel: AmqpChannel, _: Tx.Rollback) -> None:
    channel.front.roll_back()
    channel.send(Tx.RollbackOk)


async def _ignore(channel: AmqpChannel, method: Method) -> None:
    pass


_HANDLERS: Final[dict[type[Method], Callable[[AmqpChannel, Any], Handling]]] = {
    commands.Channel.Flow: _flow,
    commands.Channel.FlowOk: _ignore,
    commands.Exchange.Declare: _declare_exchange,
    commands.Exchange.Delete: _delete_exchange,
    commands.Exchange.Bind: _bind_exchange,
    commands.Exchange.Unbind: _bind_exchange,
    commands.Queue.Declare: _declare_queue,
    commands.Queue.Bind: _bind_queue,
    commands.Queue.Unbind: _bind_queue,
    commands.Queue.Purge: _purge_queue,
    commands.Queue.Delete: _delete_queue,
    Basic.Qos: _qos,
    Basic.Consume: _consume,
    Basic.Cancel: _cancel,
    Basic.CancelOk: _ignore,  # Some clients answer the broker's basic.cancel.
    Basic.Get: _get,
    Basic.Recover: _recover,
    Basic.RecoverAsync: _recover,
    Confirm.Select: _select_confirms,
    Tx.Select: _select_transactions,
    Tx.Commit: _commit,
    Tx.Rollback: _roll_back,
}
