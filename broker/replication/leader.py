"""A replica while it leads: sends each change to the followers, and says when one is committed.

A change is committed once this node's store and every member of the in-sync set have it safely.
It stands between the queue and the persistent store, and looks like the store to the queue.
"""

from collections import deque
from collections.abc import Callable
from typing import Final, Protocol

import msgspec

from broker.calls.queue_states import QueueState
from broker.ipc.store_protocol import LANE_BITS, RecordSink, ToStore
from broker.native.batch import Batch
from broker.queues.storage import EPOCH_SHIFT
from broker.replication import wire
from broker.replication.context import ReplicaContext
from broker.replication.sender_table import SenderTable
from broker.replication.session import Session
from broker.scheduling import Future, spawn

SILENCE_MAX_S: Final = 5.0
HELLO_RETRY_S: Final = 0.2
# A follower that is not awaited holds nobody up, so only this bounds what waits to be sent to it.
UNACKNOWLEDGED_SIZE_MAX: Final = 64 << 20
ENTRIES_IN_AN_EPOCH: Final = 1 << (EPOCH_SHIFT - 1)  # Half of what it has indexes for.


class OwnReplica(Protocol):
    """What a leader needs of its `Replica`."""

    context: ReplicaContext
    state: QueueState
    proposal: QueueState | None
    is_proven: bool
    is_damaged: bool
    was_sealed: bool

    def prove(self) -> None: ...

    def doubt(self) -> None: ...

    def propose(self, state: QueueState) -> None: ...

    def review_later(self) -> None: ...


class Leader:
    def __init__(self, replica: OwnReplica, sender_table: SenderTable) -> None:
        self._replica = replica
        self.context = replica.context
        self.queue_id, self.epoch = replica.state.queue_id, replica.state.epoch
        self.sender_table, self.senders = sender_table, sender_table.counts
        self.sessions: dict[str, Session] = {}
        self.sequence = 0  # Of the last change. These are the store's own numbers.
        self.safe_sequence = 0
        self.stalled = False  # It must wait for a member that it cannot reach.
        self.whole = Future[None]()  # Once its store has every confirmed entry that a member has.
        self.is_deposed = False
        self._entries = 0
        self._stored = (0, self.context.scheduler.elapsed_s)  # Our store's last progress, and when.
        self._fetched_from: set[tuple[str, int]] = set()
        self._could_serve_since_s: float | None = None
        self._waiters: deque[tuple[int, Callable[[bool], object]]] = deque()
        self._absent_since_s: dict[str, float] = {}
        self._hello_at_s: dict[str, float] = {}

    def start(self) -> None:
        if self._replica.is_proven:
            self._become_whole()

    def is_member(self, session: Session) -> bool:
        return (session.node, session.replica_id) in self._members()

    def note_fetched(self, session: Session, *, is_damaged: bool) -> None:
        """One undamaged member has all that was confirmed. Damaged ones have it only between them."""
        self._fetched_from.add((session.node, session.replica_id))
        if not is_damaged:
            self._become_whole()
        self.review()

    def _has_compared_enough(self) -> bool:
        """At the floor a silent member stays until another has caught up, and none can until we are whole.

        So an undamaged leader goes on without it. It waits from the time when enough others have answered,
        since it gains nothing sooner, and nodes often return together. A sealed log has
        lost no end, so its leader waits for no member that is down.
        """
        state, now_s = self._replica.state, self.context.scheduler.elapsed_s
        if not (unheard := set(self._members()) - self._fetched_from):
            return True
        answering = sum(bool(session.replica_id) for session in self.sessions.values())
        is_enough = 1 + answering >= min(state.floor, state.minimum)
        if self._replica.is_damaged or not is_enough or any(self._session_of(*one) for one in unheard):
            self._could_serve_since_s = None
            return False
        if self._replica.was_sealed and not any(self.context.is_live(node) for node, _ in unheard):
            return True
        if self._could_serve_since_s is None:
            self._could_serve_since_s = now_s
        return now_s - self._could_serve_since_s > SILENCE_MAX_S

    def _become_whole(self) -> None:
        self._absent_since_s = {
            node: since_s for node, since_s in self._absent_since_s.items() if node not in self.sessions
        }
        # Committing this commits whatever earlier leaders left.
        self.when_safe(self.change(ToStore.BARRIER, 0), lambda safe: self._serve() if safe else None)
        self.whole.resolve(None)

    def _serve(self) -> None:
        self._replica.prove()
        self.sender_table.knows_uncommitted = True
        self.context.serve(self.queue_id)

    def give_up(self) -> None:
        self._replica.doubt()

    def depose(self) -> None:
        self.is_deposed = True
        self.context.withdraw(self.queue_id)
        for node in list(self.sessions):
            self._close(node)
        while self._waiters:
            self._waiters.popleft()[1](False)

    # For the queue

    def change(self, operation: ToStore, subject: int, content: Batch | bytes = b"") -> int:
        if self.context.store.safe_sequence >= self.sequence:
            self._stored = (self.context.store.safe_sequence, self.context.scheduler.elapsed_s)
        self.sequence = self.context.store.change(operation, subject, content)
        for session in self.sessions.values():
            if session.replica_id:
                session.send(operation, subject % (1 << LANE_BITS), content, self.sequence)
        if isinstance(content, Batch) and content:
            self._entries += len(content)
            self.sender_table.note_appended(self.sequence, content)
        self._replica.review_later()
        return self.sequence

    def note_sender(self, sender: int, count: int) -> None:
        self.sender_table.note(sender, count)
        for session in self.sessions.values():
            if session.is_awaited:
                session.sink.send(wire.SENDER, self.queue_id, sender, count)

    def when_safe(self, sequence: int, callback: Callable[[bool], object]) -> None:
        """Calls back with False if it is deposed first."""
        if sequence <= self.safe_sequence or self.is_deposed:
            callback(sequence <= self.safe_sequence)
        else:
            self._waiters.append((sequence, callback))
            self.context.store.when_safe(sequence, lambda _: self._commit())

    def sync(self) -> Future[bool]:
        synced: Future[bool] = Future()
        self.when_safe(self.change(ToStore.BARRIER, 0), synced.resolve)
        return synced

    # Committing

    def _members(self) -> list[tuple[str, int]]:
        """Until a proposal's fate is known, either set may be the one that elects the next leader."""
        state, proposal = self._replica.state, self._replica.proposal
        members = [*state.in_sync.items(), *(proposal.in_sync.items() if proposal else ())]
        return [member for member in members if member[0] != self.context.node_id]

    def _session_of(self, node: str, replica_id: int) -> Session | None:
        session = self.sessions.get(node)
        return session if session and session.replica_id == replica_id else None

    def _commit(self) -> None:
        state = self._replica.state
        if self.is_deposed or len(state.in_sync) < min(state.floor, state.minimum):
            return
        safe = min(self.context.store.safe_sequence, self.sequence)
        for node, replica_id in self._members():
            session = self._session_of(node, replica_id)
            if not session or session.safe_sequence is None:
                return
        for session in self.sessions.values():
            if session.is_awaited:
                safe = min(safe, session.safe_sequence or 0)
        self.safe_sequence = max(self.safe_sequence, safe)
        self.sender_table.note_committed(self.safe_sequence)
        while self._waiters and self._waiters[0][0] <= self.safe_sequence:
            self._waiters.popleft()[1](True)

    # Followers

    def on_record(
        self, node: str, sink: RecordSink, operation: int, number: int, value: int, content: Batch | bytes
    ) -> None:
        if operation in (wire.ACKNOWLEDGE, wire.INVENTORY, wire.DAMAGED_INVENTORY):
            self.context.pace.note_answer(sink)
        session = self.sessions.get(node)
        if not session or session.sink is not sink or session.number != number:
            return None
        if isinstance(content, Batch):
            session.found = content
        elif operation == wire.FOUND_UNTIL:
            session.on_found_until(value)
        elif operation == wire.ACKNOWLEDGE:
            was_equal = session.safe_sequence is not None
            session.on_acknowledge(value)
            if was_equal:
                return self._commit()
        elif operation in (wire.INVENTORY, wire.DAMAGED_INVENTORY):
            spawn(session.begin(value, content, is_damaged=operation == wire.DAMAGED_INVENTORY))
        else:
            self._close(node)
        self.review()

    def _close(self, node: str) -> None:
        session = self.sessions.pop(node)
        if self.context.wire_to(node, self.queue_id) is session.sink:
            session.sink.send(wire.GOODBYE, self.queue_id)
        session.close()

    def review(self) -> None:
        """Brings sessions and the in-sync set in line with what is wanted and who answers."""
        if self.is_deposed:
            return
        if not self.whole.done and self._has_compared_enough():
            self._become_whole()
        state = self._replica.state
        failed = self._tend_sessions(state)
        if (wanted := self._wanted_state(state, failed)) != state:
            self._replica.propose(wanted)
        was_stalled = self.stalled
        self.stalled = any(node in failed for node, _ in self._members())
        if was_stalled and not self.stalled:
            self.context.wake(self.queue_id)
        self._commit()
        owing = any(session.owes_since_s is not None for session in self.sessions.values())
        if (
            owing
            or self._waiters
            or not self.whole.done
            or any(self.context.wire_to(node, self.queue_id) for node in self._absent_since_s)
        ):
            self._replica.review_later()

    def _tend_sessions(self, state: QueueState) -> set[str]:
        """Returns the members of the in-sync set that it would be better off without."""
        now_s, failed = self.context.scheduler.elapsed_s, set[str]()
        members = dict(self._members())
        followers = {*members, *(() if state.sync_paused else state.replicas)} - {self.context.node_id}
        for node in sorted(followers | self.sessions.keys()):
            sink = self.context.wire_to(node, self.queue_id)
            if (session := self.sessions.get(node)) and (
                node not in followers or session.sink is not sink or self._is_hopeless(session, now_s)
            ):
                self._absent_since_s.setdefault(node, session.owes_since_s or now_s)
                self._close(node)
            if node not in followers:
                self._absent_since_s.pop(node, None)
                continue
            if node not in self.sessions and sink and now_s >= self._hello_at_s.get(node, 0):
                self._hello_at_s[node] = now_s + HELLO_RETRY_S
                self.sessions[node] = Session(self, node, sink)
            session = self.sessions.get(node)
            if session and session.safe_sequence is not None:
                self._absent_since_s.pop(node, None)
            is_overdue = now_s - self._absent_since_s.get(node, now_s) > SILENCE_MAX_S
            if not session or session.safe_sequence is None:
                self._absent_since_s.setdefault(node, now_s)
            is_another = session and session.replica_id not in (0, members.get(node))
            # Just after a start, links are still being dialled, and members may have what we have lost.
            is_down = self.whole.done and not self.context.is_live(node)
            is_cut_off = not sink and (self._replica.is_proven or is_down)
            if node in members and (is_cut_off or is_overdue or is_another):
                failed.add(node)
        return failed

    def _is_hopeless(self, session: Session, now_s: float) -> bool:
        if now_s - self._silent_since_s(session, now_s) > SILENCE_MAX_S:
            return True
        return not session.is_awaited and session.unacknowledged_size > UNACKNOWLEDGED_SIZE_MAX

    def _silent_since_s(self, session: Session, now_s: float) -> float:
        owes_since_s = session.owes_since_s
        return now_s if owes_since_s is None else self.context.pace.silent_since_s(session.sink, owes_since_s)

    def _is_store_hung(self) -> bool:
        """It is held to the same limit as a follower, since the node may well keep its lease."""
        stored, now_s = self.context.store.safe_sequence, self.context.scheduler.elapsed_s
        if stored != self._stored[0] or stored >= self.sequence:
            self._stored = (stored, now_s)
        return now_s - self._stored[1] > SILENCE_MAX_S

    def _wanted_state(self, state: QueueState, failed: set[str]) -> QueueState:
        me, is_damaged = self.context.node_id, self._replica.is_damaged and not self.whole.done
        if is_damaged or state.is_leader_damaged:  # Any member may have the last copy of a message.
            return msgspec.structs.replace(state, is_leader_damaged=is_damaged)
        equal = {node: one.replica_id for node, one in self.sessions.items() if one.safe_sequence is not None}
        in_sync, failed = state.in_sync | equal, failed - equal.keys()
        floor = min(state.floor, state.minimum)
        for node in sorted(in_sync.keys() - {me}, key=lambda node: (node not in failed, node)):
            is_spare = node not in state.replicas and len(in_sync) > len(state.replicas)
            if (node in failed or is_spare) and len(in_sync) > floor:
                del in_sync[node]
        floor = min(state.minimum, max(floor, len(in_sync.keys() - failed)))
        if in_sync != state.in_sync or floor != state.floor:
            return msgspec.structs.replace(state, in_sync=in_sync, floor=floor)
        heirs = [node for node in state.replicas if node in equal and node in in_sync]
        is_unfit = self._is_store_hung() or self.context.store.failing
        if heirs and is_unfit and len(in_sync) > floor:
            del in_sync[me]
            return msgspec.structs.replace(state, leader=heirs[0], epoch=state.epoch + 1, in_sync=in_sync)
        if heirs and (me not in state.replicas or self.context.store.failing):
            return msgspec.structs.replace(state, leader=heirs[0], epoch=state.epoch + 1)
        if self._entries > ENTRIES_IN_AN_EPOCH:
            return msgspec.structs.replace(state, epoch=state.epoch + 1)
        return state
