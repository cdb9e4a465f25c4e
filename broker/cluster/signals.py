"""Waiting for a condition that other tasks change."""

from collections.abc import Callable

import trio


class Signal:
    def __init__(self) -> None:
        self._event = trio.Event()

    def send(self) -> None:
        self._event.set()
        self._event = trio.Event()

    async def wait(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
