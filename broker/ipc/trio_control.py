"""A control channel driven by trio, for the processes that are off the message path."""

import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import trio

from broker.ipc.control import ControlChannel, PeerGone, Q, Request
from broker.scheduling import Future

R = TypeVar("R")


async def wait_for(future: Future[R]) -> R:
    if not future.done:
        done = trio.Event()
        future.then(done.set)
        await done.wait()
    return future.result()


async def gather(answers: Iterable[Future[R]]) -> list[R]:
    """Leaves out those of processes that died meanwhile."""
    results = []
    for answer in list(answers):
        with contextlib.suppress(PeerGone):
            results.append(await wait_for(answer))
    return results


class TrioControl:
    def __init__(self, connected: socket.socket) -> None:
        self._blocked = trio.Event()
        self.channel = ControlChannel(connected, lambda: self._blocked.set(), survives_bugs=True)
        self._nursery: trio.Nursery

    async def ask(self, request: Request[R], fds: Sequence[int] = ()) -> R:
        """Raises an AmqpError or PeerGone."""
        return await wait_for(self.channel.call(request, fds))

    def serve(self, request: type[Q], handler: Callable[[Q], Awaitable[Any]]) -> None:
        """Each call gets a task of its own, so a handler may begin before an earlier one."""

        async def answer_call(call: Q, answer: Future[Any]) -> None:
            try:
                result = await handler(call)
            except Exception as error:  # The channel logs it, unless it is a refusal.
                answer.fail(error)
            else:
                answer.resolve(result)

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
