"""reverse_dns_lookups. Names are looked up for listings only, so no client waits on a resolver."""

import contextlib
import functools
import socket
from collections.abc import Iterable
from typing import Final

import trio

PATIENCE_S: Final = 2.0
_threads: Final = trio.CapacityLimiter(16)


@functools.lru_cache(maxsize=65_536)
def _name_of(address: str) -> str:
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyaddr(address)[0]
    return address


async def names_of(addresses: Iterable[str]) -> dict[str, str]:
    """An address whose name is not found in time stands for itself."""
    names = {address: address for address in addresses}

    async def look_up(address: str) -> None:
        names[address] = await trio.to_thread.run_sync(
            _name_of, address, abandon_on_cancel=True, limiter=_threads
        )

    with trio.move_on_after(PATIENCE_S):
        async with trio.open_nursery() as nursery:
            for address in names:
                nursery.start_soon(look_up, address)
    return names
