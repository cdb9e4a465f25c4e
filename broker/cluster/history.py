"""How far this node has followed etcd, so that it notices one that was restored from an older backup.

Such an etcd has forgotten queues, whose messages would pass for those of deleted ones. Its revision alone
does not show that: other writers raise it again, and so does `etcdutl snapshot restore --bump-revision`.
So after each change the node also writes a stamp, a key that nobody else writes.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Final, NoReturn

import msgspec
import trio
from msgspec.structs import replace

from broker.cluster import files, keys, layout
from broker.cluster.errors import ClusterError
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Transact
from broker.cluster.etcd.errors import EtcdError, WentBack
from broker.cluster.etcd.requests import Compare
from broker.cluster.membership_file import Membership

log = logging.getLogger("leveret.cluster")

FILE_NAME: Final = "etcd-revision.json"
STAMPS: Final = keys.ROOT + "stamp/"  # And a node's id. Only its revision matters.
STAMP_INTERVAL_S: Final = 0.5


class Position(msgspec.Struct, frozen=True):
    node_id: str = ""
    generation: str = ""
    revision: int = 0
    head: int = 0  # The revision of the last change of definitions.
    stamp: int = 0  # The revision of this node's last stamp.
    is_refused: bool = False  # The node has refused an etcd that went back.
    is_accepted: bool = False  # The operator has told the next start to go on with it.
    # It covers the declaration of every stored queue, so one that etcd lacks has been deleted.
    covers_store: bool = False

    def conditions(self) -> list[Compare]:
        written = {layout.HEAD: self.head, STAMPS + self.node_id: self.stamp}
        return [requests.written_since(key, revision) for key, revision in written.items() if revision]


class History:
    def __init__(self, data_dir: Path, ours: Callable[[], Membership | None]) -> None:
        self.path, self._ours = data_dir / FILE_NAME, ours
        self._saving = trio.Lock()
        self._stamp_due = trio.Event()
        try:
            self.position = msgspec.json.decode(self.path.read_bytes(), type=Position)
        except FileNotFoundError:
            self.position = Position()
        except (OSError, msgspec.MsgspecError) as error:
            raise ClusterError(
                f"cannot read {self.path}: {error}. Remove it, if etcd has not been restored from a backup"
            ) from error

    def _beginning(self) -> Position:
        ours = self._ours()
        return Position(ours.node_id, ours.generation) if ours else Position()

    @property
    def is_binding(self) -> bool:
        """False once an operator has agreed to lose changes, by `force_boot` or by a forced recovery."""
        position, now = self.position, self._beginning()
        is_ours = (position.node_id, position.generation) == (now.node_id, now.generation)
        return is_ours and not position.is_accepted

    # Checking

    async def went_back(self, transact: Transact) -> bool:
        position = self.position  # Before asking, so that the answer is the later of the two.
        if not position.revision or position.node_id != self._beginning().node_id:
            return False
        reading = [requests.read(keys.CLUSTER)]  # Without one, a member may answer from its stale copy.
        outcome = await transact(requests.transaction(position.conditions(), reading))
        if outcome.revision < position.revision:
            return True
        if outcome.succeeded:
            return False
        # A node that was removed has lost its stamp too, and is told so elsewhere.
        is_listed = [requests.present(keys.NODES + position.node_id)]
        return (await transact(requests.transaction(is_listed, reading))).succeeded

    async def verify(self, transact: Transact) -> None:
        if self.is_binding and await self.went_back(transact):
            raise WentBack(
                f"etcd went back: it lacks changes that were made by revision {self.position.revision}, "
                "as after a restore from an older backup. No message was deleted. Bring back etcd's later "
                "data, or run 'leveretctl force_boot' to go on without those changes"
            )

    async def refuse(self) -> None:
        if not self.position.is_refused:
            self.position = replace(self.position, is_refused=True)
            await self._save()

    def accept(self) -> bool:
        """False if nothing was refused. Raises OSError."""
        if not self.position.is_refused:
            return False
        self.position = replace(self.position, is_refused=False, is_accepted=True)
        files.replace(self.path, msgspec.json.encode(self.position))
        return True

    async def resume(self) -> None:
        """For a start that goes on with the etcd that it has found."""
        before = self.position
        self.position = replace(before, is_refused=False) if self.is_binding else self._beginning()
        if self.position != before:
            await self._save()

    @property
    def covers_store(self) -> bool:
        return self.is_binding and self.position.covers_store

    async def cover_store(self) -> None:
        """Once each queue in the store is either defined, or on record as unknown."""
        if self.is_binding and not self.position.covers_store:
            self.position = replace(self.position, covers_store=True)
            await self._save()

    async def forget(self) -> None:
        async with self._saving:
            self.position = Position()
            files.remove(self.path)

    # Recording

    async def note(self, revision: int, head: int, *, has_changes: bool, is_urgent: bool) -> None:
        """An urgent one is on disk when this returns."""
        before = self.position if self.is_binding else self._beginning()
        self.position = replace(before, revision=max(revision, before.revision), head=max(head, before.head))
        if has_changes:
            self._stamp_due.set()
        if is_urgent:
            await self._save()

    async def keep_stamping(self, transact: Transact) -> NoReturn:
        while True:
            await self._stamp_due.wait()
            self._stamp_due = trio.Event()
            try:
                await self._stamp(transact)
            except EtcdError:
                self._stamp_due.set()
            await trio.sleep(STAMP_INTERVAL_S)

    async def _stamp(self, transact: Transact) -> None:
        if not self.is_binding:
            return
        before = self.position
        when = [requests.present(keys.NODES + before.node_id), *before.conditions()]
        outcome = await transact(requests.transaction(when, [requests.put(STAMPS + before.node_id, b"")]))
        if outcome.succeeded and self.position.generation == before.generation:
            self.position = replace(self.position, stamp=outcome.revision)
            await self._save()

    async def _save(self) -> None:
        async with self._saving:
            try:
                await trio.to_thread.run_sync(files.replace, self.path, msgspec.json.encode(self.position))
            except OSError as error:  # A full disk must not keep the node from deleting queues.
                log.warning("cannot write %s: %s", self.path, error.strerror)
