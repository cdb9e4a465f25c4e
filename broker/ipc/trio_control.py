"""A control channel driven by trio, for the processes that are off the message path."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio

from broker.amqp.errors import AmqpError
from broker.ipc.control import ControlChannel, Q, Request
from broker.scheduling import Future

R = TypeVar("R")


async def wait_for(future: Future[R]) -> R:
    if not future.done:
        done = trio.Event()
        future.then(done.set)
        await done.wait()
    return future.result()


class TrioControl:
    def __init__(self, connected: socket.socket) -> None:
        self._blocked = trio.Event()
        self.channel = ControlChannel(connected, lambda: self._blocked.set())
        self._nursery: trio.Nursery

    async def ask(self, request: Request[R], fds: Sequence[int] = ()) -> R:
        """Raises an AmqpError or PeerGone."""
        return await wait_for(self.channel.call(request, fds))

    def serve(self, request: type[Q], handler: Callable[[Q], Awaitable[Any]]) -> None:
        """Each call gets a task of its own, so a handler may begin before an earlier one."""

        async def answer_call(call: Q, answer: Future[Any]) -> None:
            try:
                answer.resolve(await handler(call))
            except AmqpError as error:
                answer.fail(error)

        def start(call: Q) -> Future[Any]:
            answer: Future[Any] = Future()
            self._nursery.start_soon(answer_call, call, answer)
            return answer

        self.channel.serve(request, start)

    async def run(self) -> None:
        """Returns when the other end has gone."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._send_when_possible)
                while not self.channel.closed:
                    await trio.lowlevel.wait_readable(self.channel.socket)
                    self.channel.receive()
                self._nursery.cancel_scope.cancel()
        finally:
            self.channel.close()
            self.channel.socket.close()

    async def _send_when_possible(self) -> None:
        while True:
            await self._blocked.wait()
            self._blocked = trio.Event()
            while not self.channel.flush():
                await trio.lowlevel.wait_writable(self.channel.socket)
