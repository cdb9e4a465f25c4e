"""This node's lease. Losing it makes the others take over, and is never what keeps data safe."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import msgspec
import psutil
import trio
from msgspec.structs import replace

from broker.calls.queue_states import BOOT_BITS
from broker.cluster import keys, layout
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import EtcdError, Full, Refused
from broker.cluster.layout import Live
from broker.cluster.signals import Signal
from broker.cluster.view import View
from broker.scheduling import Future

log = logging.getLogger("leveret.cluster")

LEASE_S: Final = 5
RENEW_INTERVAL_S: Final = 1.0
RETRY_S: Final = 0.2
SUSPECT_AFTER_S: Final = 1.0  # Renewing stops while the disk, or an idle process, is this late.
BUSY_MAX_S: Final = 30.0  # A process that computes for longer without answering counts as hung too.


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


class _Renewer:
    """Has a thread, so that a supervisor that is busy with a large listing or import keeps its lease."""

    def __init__(self, view: View) -> None:
        self.lease = 0
        self.is_suspect = False  # Something of this node may hang.
        self.supervised_at_s = time.monotonic()
        self._view = view
        self._stopped = threading.Event()

    async def run(self) -> None:
        try:
            await trio.to_thread.run_sync(trio.run, self._keep_renewing, abandon_on_cancel=True)
        finally:
            self._stopped.set()

    async def _keep_renewing(self) -> None:
        shared = self._view.etcd
        etcd = Etcd(shared.endpoints, shared.tls, shared.guard)
        while not self._stopped.is_set():
            pause_s = RETRY_S
            etcd.tls = shared.tls
            if set(etcd.endpoints) != set(shared.endpoints):
                etcd.use(shared.endpoints)
            if self.lease and not self.is_suspect and time.monotonic() - self.supervised_at_s < BUSY_MAX_S:
                with contextlib.suppress(EtcdError):
                    if await etcd.renew_lease(self.lease):
                        self._view.silent_s = 0
                    pause_s = RENEW_INTERVAL_S
            await trio.sleep(pause_s)
        etcd.disconnect()


class Probe:
    """A question to a child process. One that is too busy to answer does not hang, up to a point."""

    def __init__(self, pid: int, answer: Future[Any]) -> None:
        self._pid, self.answer = pid, answer
        self._waited_s = self._idle_s = 0.0

    def is_suspect(self, watched_s: float) -> bool:
        """`watched_s` have passed since the last call. Waiting for a core counts as work; waking now
        and then does not."""
        if self.answer.done:
            return False
        is_working = False
        with contextlib.suppress(psutil.Error):
            is_working = psutil.Process(self._pid).status() == psutil.STATUS_RUNNING
        self._waited_s += watched_s
        self._idle_s = max(0, self._idle_s + (-watched_s if is_working else watched_s))
        return self._idle_s > SUSPECT_AFTER_S or self._waited_s > BUSY_MAX_S


class Liveness:
    def __init__(
        self, view: View, node_id: str, live: Live, probe_file: Path, ask_children: Callable[[], list[Probe]]
    ) -> None:
        self.live = live
        self.revision = 0  # At which `live` was last written.
        self._view, self._node_id = view, node_id
        self._probe_file, self._ask_children = probe_file, ask_children
        self._renewer = _Renewer(view)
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
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._renewer.run)
                nursery.start_soon(self._keep_checking_health)
                await self._keep_registered(task_status)

    async def _keep_checking_health(self) -> None:
        renewer, is_failing = self._renewer, False
        while True:
            probes, watched_s, synced = self._ask_children(), 0.0, threading.Event()
            async with trio.open_nursery() as nursery:
                failures: list[OSError] = []
                nursery.start_soon(self._sync, synced, failures)
                while not (synced.is_set() and all(probe.answer.done for probe in probes)):
                    await trio.sleep(RETRY_S)
                    # However long that took: while this process is busy it neither asks nor hears answers.
                    watched_s += RETRY_S
                    renewer.supervised_at_s = time.monotonic()
                    suspects = [probe for probe in probes if probe.is_suspect(RETRY_S)]
                    is_disk_late = not synced.is_set() and watched_s > SUSPECT_AFTER_S
                    renewer.is_suspect = is_failing or is_disk_late or bool(suspects)
            if failures and not is_failing:
                log.error("This node gives up its lease, since it cannot write to disk: %s", failures[0])
            renewer.is_suspect = is_failing = bool(failures)
            await trio.sleep(RENEW_INTERVAL_S - RETRY_S)

    async def _sync(self, synced: threading.Event, failures: list[OSError]) -> None:
        def sync() -> None:
            try:
                _write_and_sync(self._probe_file)
            except OSError as error:
                failures.append(error)
            synced.set()

        await trio.to_thread.run_sync(sync, abandon_on_cancel=True)

    async def _keep_registered(self, task_status: trio.TaskStatus[None]) -> None:
        last_cause = ""
        while True:
            try:
                await self._register()
            except EtcdError as error:
                if (cause := str(error)) != last_cause and self._view.has_majority:
                    log.warning("This node cannot say that it is running: %s", last_cause := cause)
                await trio.sleep(RETRY_S)
                continue
            if self.revision:
                task_status.started()
                task_status, last_cause = trio.TASK_STATUS_IGNORED, ""
            with trio.move_on_after(RENEW_INTERVAL_S / 2):
                await self._amended.wait()

    async def _register(self) -> None:
        view, renewer = self._view, self._renewer
        if self._written and view.revision >= self.revision and self._node_id not in view.live:
            log.warning("This node's lease ran out, so others may have taken over its queues")
            renewer.lease, self._written = 0, None
        while (live := self.live) != self._written and not renewer.is_suspect:
            renewer.lease = renewer.lease or await view.etcd.grant_lease(LEASE_S)
            writes = [
                requests.put(keys.LIVE + self._node_id, msgspec.json.encode(live), renewer.lease),
                requests.delete(layout.STOPPED + self._node_id),
            ]
            try:
                outcome = await view.etcd.transact([requests.present(keys.NODES + self._node_id)], writes)
            except Refused as error:
                if not isinstance(error, Full):  # The lease has run out.
                    renewer.lease = 0
                raise
            self._written, self.revision = live, outcome.revision

    async def end(self) -> None:
        """Tells the others that the node has stopped on purpose. Raises EtcdError."""
        self._scope.cancel()
        await self._view.etcd.transact(
            [requests.present(keys.NODES + self._node_id)],
            [requests.put(layout.STOPPED + self._node_id, b"")],
        )
        if self._renewer.lease:
            await self._view.etcd.revoke_lease(self._renewer.lease)
