"""One open channel: its methods, and what their handlers share."""

import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Final, TypeVar

from pamqp import commands
from pamqp.base import Frame as Method
from pamqp.commands import Basic, Confirm, Tx

from broker.amqp import methods
from broker.amqp.errors import AmqpError, CommandInvalid, NotFound, PreconditionFailed, Unimplemented, missing
from broker.definitions import access, topology
from broker.definitions.records import Queue
from broker.definitions.requests import Amendment
from broker.front import declaring, presenting
from broker.front.consuming import Consumers
from broker.front.ledger import Ledger
from broker.front.publishing import Publisher
from broker.front.transaction import Transaction
from broker.native.batch import Batch
from broker.queues.links import ConsumerSink, Counts, QueueGone, QueueRequest
from broker.scheduling import Future

if TYPE_CHECKING:
    from broker.front.connection import Connection

log = logging.getLogger("leveret.channel")
T = TypeVar("T")


class ChannelGone(Exception):
    """Ends a handler whose channel was closed while it waited."""


class Channel:
    __slots__ = (
        *("connection", "context", "socket", "number", "vhost", "user"),
        *("publisher", "consumers", "ledger", "last_queue", "released", "_releases", "_has_cut_headers"),
    )

    def __init__(self, connection: "Connection", number: int) -> None:
        assert connection.vhost
        self.connection = connection
        self.context = connection.context
        self.socket = connection.socket
        self.number = number
        self.vhost = connection.vhost
        self.user = connection.user
        self.last_queue = ""
        self.released = False  # It holds nothing and sends nothing, and only the closing is left.
        self._releases: list[Future[Counts]] = []
        self._has_cut_headers = False
        self.ledger = Ledger()
        self.publisher: Publisher = Publisher(self)
        self.consumers: Consumers = Consumers(self)

    def handle(self, method: Method) -> Coroutine[Future[Any], None, None]:
        if handler := _HANDLERS.get(type(method)):
            return handler(self, method)
        raise CommandInvalid(f"unexpected method '{methods.label(method)}' on channel {self.number}")

    # For handlers

    def write(self, frames: bytes) -> None:
        if not self.released:
            self.socket.write(frames)
            self.connection.flow.note_replies(len(frames))

    def send(self, method: type[Method], **fields: Any) -> None:
        self.write(methods.encode(self.number, method, **fields))

    def present(self, messages: Batch) -> None:
        if presenting.present(messages, self.connection.frame_max) and not self._has_cut_headers:
            self._has_cut_headers = True
            log.warning(
                "channel %d of %s gets messages without the broker's headers, which would pass its frame_max",
                *(self.number, self.connection),
            )

    def write_content(self, before: bytes, after: bytes, messages: Batch) -> None:
        size = messages.size
        self.socket.write_content(self.number, before, after, messages)
        self.connection.flow.note_replies(size - messages.size)

    @staticmethod
    def arguments(method: Any) -> bytes:
        """The codec leaves a table as bytes, whatever pamqp's annotations say."""
        encoded: bytes = method.arguments
        return encoded

    async def wait(self, future: Future[T]) -> T:
        result = await future
        if self.released:
            raise ChannelGone
        return result

    async def amend(self, amendment: Amendment) -> None:
        await self.wait(self.context.amend(amendment))

    async def ask(self, queue: Queue, request: QueueRequest, sink: ConsumerSink | None = None) -> Counts:
        try:
            return await self.wait(self.context.routes.link_to(queue).request(request, sink))
        except QueueGone:
            raise missing("queue", queue.name, queue.vhost) from None

    def require(self, right: access.Right, kind: str, name: str) -> None:
        access.require(self.vhost, self.user, right, kind, name)

    def queue_name(self, name: str) -> str:
        """The empty name stands for the queue that the channel declared last."""
        if not (name or self.last_queue):
            raise NotFound("no previously declared queue")
        return name or self.last_queue

    def find_queue(self, name: str, right: access.Right) -> Queue:
        name = self.queue_name(name)
        self.require(right, "queue", name)
        queue = self.vhost.queue(name)
        topology.require_exclusive_access(queue, self.connection.id)
        return queue

    # Closing

    def release(self) -> list[Future[Counts]]:
        if not self.released:
            if self.publisher.confirms and self.connection.is_writable:
                self.publisher.confirms.flush()
            self.released = True
            self._releases = self.consumers.release() + self.publisher.await_arrival()
        return self._releases

    async def finish(self) -> None:
        """Returns once its queues have what it published, and have taken back what it held."""
        for released in self.release():
            try:
                await released
            except AmqpError as error:
                log.warning("an auto-delete queue could not be deleted: %s", error)

    def fail(self, error: AmqpError, method_index: int = 0) -> None:
        self.connection.keep_postponed_settles()
        if self.released:
            return
        log.warning("channel %d of %s is closed: %s", self.number, self.connection, error.reply_text)
        self.release()
        self.socket.write(methods.encode_close(self.number, error, method_index))

    # Modes

    async def _on_flow(self, method: commands.Channel.Flow) -> None:
        if not method.active:
            raise Unimplemented("active=false")
        self.send(commands.Channel.FlowOk, active=True)

    async def _on_confirm_select(self, method: Confirm.Select) -> None:
        if self.publisher.transaction:
            raise PreconditionFailed("cannot switch from tx to confirm mode")
        self.publisher.select_confirms()
        if not method.nowait:
            self.send(Confirm.SelectOk)

    async def _on_tx_select(self, _: Tx.Select) -> None:
        if self.publisher.confirms:
            raise PreconditionFailed("cannot switch from confirm to tx mode")
        self.publisher.transaction = self.publisher.transaction or Transaction(self)
        self.send(Tx.SelectOk)

    async def _on_tx_end(self, method: Tx.Commit | Tx.Rollback) -> None:
        if not (transaction := self.publisher.transaction):
            raise PreconditionFailed("channel is not transactional")
        if isinstance(method, Tx.Commit):
            await transaction.commit()
            self.send(Tx.CommitOk)
        else:
            transaction.roll_back()
            self.send(Tx.RollbackOk)


async def _ignore(channel: Channel, method: Method) -> None:
    pass


_HANDLERS: Final[dict[type[Method], Callable[[Channel, Any], Coroutine[Future[Any], None, None]]]] = {
    commands.Channel.Flow: Channel._on_flow,
    commands.Channel.FlowOk: _ignore,
    commands.Exchange.Declare: declaring.on_exchange_declare,
    commands.Exchange.Delete: declaring.on_exchange_delete,
    commands.Exchange.Bind: declaring.on_exchange_binding,
    commands.Exchange.Unbind: declaring.on_exchange_binding,
    commands.Queue.Declare: declaring.on_queue_declare,
    commands.Queue.Bind: declaring.on_queue_binding,
    commands.Queue.Unbind: declaring.on_queue_binding,
    commands.Queue.Purge: declaring.on_queue_purge,
    commands.Queue.Delete: declaring.on_queue_delete,
    Basic.Qos: lambda channel, method: channel.consumers.on_qos(method),
    Basic.Consume: lambda channel, method: channel.consumers.on_consume(method),
    Basic.Cancel: lambda channel, method: channel.consumers.on_cancel(method),
    Basic.CancelOk: _ignore,  # Some clients answer the broker's basic.cancel.
    Basic.Get: lambda channel, method: channel.consumers.on_get(method),
    Basic.Recover: lambda channel, method: channel.consumers.on_recover(method),
    Basic.RecoverAsync: lambda channel, method: channel.consumers.on_recover(method),
    Confirm.Select: Channel._on_confirm_select,
    Tx.Select: Channel._on_tx_select,
    Tx.Commit: Channel._on_tx_end,
    Tx.Rollback: Channel._on_tx_end,
}
