"""This node's lease. Losing it makes the others take over, and is never what keeps data safe."""

import errno
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final

import msgspec
import trio
from msgspec.structs import replace

from broker.cluster import keys, layout
from broker.cluster.etcd import requests
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.layout import Live
from broker.cluster.signals import Signal
from broker.cluster.view import View

log = logging.getLogger("leveret.cluster")

LEASE_S: Final = 5
RENEW_INTERVAL_S: Final = 1.0
RETRY_S: Final = 0.2
BOOT_BITS: Final = 15


async def claim_boot(view: View, node_id: str) -> int:
    """A number that no running node has. It also ends the last run's sign of life. Raises EtcdError."""
    while True:
        last = await view.etcd.get(layout.BOOTS)
        taken, boot = {live.boot for live in view.live.values()}, int(last.value) if last else 0
        while (boot := boot % (2**BOOT_BITS - 1) + 1) in taken:
            pass
        outcome = await view.etcd.transact(
            [requests.unchanged(layout.BOOTS, last.revision if last else 0)],
            [requests.put(layout.BOOTS, b"%d" % boot), requests.delete(keys.LIVE + node_id)],
        )
        if outcome.succeeded:
            return boot


def _write_and_sync(path: Path) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(fd, os.urandom(8))
            os.fdatasync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        # A full disk still answers, and the disk alarm deals with it.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


class Liveness:
    def __init__(
        self,
        view: View,
        node_id: str,
        live: Live,
        probe_file: Path,
        ask_children: Callable[[], Awaitable[object]],
    ) -> None:
        self.live = live
        self.revision = 0  # At which `live` was last written.
        self._view, self._node_id = view, node_id
        self._probe_file, self._ask_children = probe_file, ask_children
        self._lease = 0
        self._written: Live | None = None
        self._amended = Signal()
        self._scope = trio.CancelScope()

    def amend(self, **fields: Any) -> None:
        self.live = replace(self.live, **fields)
        self._amended.send()

    async def published(self) -> bool:
        """Returns once the view shows `live` as it is now. False if there is no majority."""
        await self._view.changed.until(
            lambda: self._view.live.get(self._node_id) == self.live or not self._view.has_majority
        )
        return self._view.has_majority

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Has started once the node is live, and returns after `end`."""
        last_cause = ""
        with self._scope:
            while True:
                began_s = trio.current_time()
                try:
                    await self._ask_children()
                    await trio.to_thread.run_sync(_write_and_sync, self._probe_file, abandon_on_cancel=True)
                    await self._renew()
                except (EtcdError, OSError) as error:
                    if (cause := str(error)) != last_cause and self._view.has_majority:
                        log.warning("This node's lease was not renewed: %s", last_cause := cause)
                    await trio.sleep(RETRY_S)
                    continue
                task_status.started()
                task_status, last_cause = trio.TASK_STATUS_IGNORED, ""
                with trio.move_on_at(began_s + RENEW_INTERVAL_S):
                    await self._amended.until(lambda: self._written != self.live)

    async def _renew(self) -> None:
        etcd, view = self._view.etcd, self._view
        if self._lease and not await etcd.renew_lease(self._lease):
            log.warning("This node's lease ran out, so others may have taken over its queues")
            self._lease = 0
        if not self._lease:
            self._lease, self._written = await etcd.grant_lease(LEASE_S), None
        is_missing = view.revision >= self.revision and self._node_id not in view.live
        if (live := self.live) != self._written or is_missing:
            writes = [
                requests.put(keys.LIVE + self._node_id, msgspec.json.encode(live), self._lease),
                requests.delete(layout.STOPPED + self._node_id),
            ]
            outcome = await etcd.transact([requests.present(keys.NODES + self._node_id)], writes)
            self._written = live
            if outcome.succeeded:
                self.revision = outcome.revision

    async def end(self) -> None:
        """Tells the others that the node has stopped on purpose. Raises EtcdError."""
        self._scope.cancel()
        await self._view.etcd.transact(
            [requests.present(keys.NODES + self._node_id)],
            [requests.put(layout.STOPPED + self._node_id, b"")],
        )
        if self._lease:
            await self._view.etcd.revoke_lease(self._lease)
