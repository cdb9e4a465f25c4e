"""This node's copy of one replicated queue: its identity, the epochs it has promised, and elections.

Clocks and liveness only decide when to propose. Whether a proposal holds is etcd's decision, and a
leader that has been replaced commits nothing, because it needs its successor's acknowledgement.
"""

import logging
import secrets
import struct
from typing import Final

from msgspec.structs import replace

from broker.calls.queue_states import IDENTITY_BIT, LOST, QueueState
from broker.ipc.store_protocol import INDEX_RANGE, RecordSink, ToStore, log_id
from broker.native.batch import ALL, Batch
from broker.queues.storage import EPOCH_SHIFT, LANE_SHIFT
from broker.replication import wire
from broker.replication.context import ReplicaContext
from broker.replication.follower import Follower
from broker.replication.leader import SILENCE_MAX_S, Leader
from broker.replication.sender_table import SenderTable
from broker.scheduling import Future, spawn

log = logging.getLogger("leveret.mirroring")

PROPOSAL_REPEAT_S: Final = 2.0
TURN_S: Final = 0.5  # Candidates stand one after another, this far apart.
# Two nodes that reach etcd and not each other would otherwise depose each other without a pause.
TERM_MIN_S: Final = 2.0
FIRST_HELLO_MAX_S: Final = 2 * SILENCE_MAX_S  # In a handover the new leader first waits for the old.
_IDENTITY: Final = struct.Struct("<QI??2x")  # replica id, promised epoch, whether it is damaged, and sealed


def _new_replica_id() -> int:
    return secrets.randbits(62) + 1


class Replica:
    def __init__(self, context: ReplicaContext, state: QueueState) -> None:
        self.context, self.state = context, state
        self.id = 0  # Until it has been read.
        self.promised = 0
        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self.proposal: QueueState | None = None
        # A disk can lose the end of a file without a trace. So after a start the log counts as whole
        # only once it has been compared with another, or no other has answered.
        self.is_proven = False
        # The store has seen damage, or a torn write that may be damage. Then silence proves nothing.
        self.is_damaged = False
        # The store ends with what a clean stop wrote, so it has not lost its end since.
        self.was_sealed = False
        self._is_sealed = False
        self._senders = SenderTable()  # It outlives a leader, for the next one on this node.
        self._identity_log = log_id(state.queue_id | IDENTITY_BIT, 0)
        self._identity_index = 0
        self._preparing = False
        self._removed = False
        self._proposed_at_s = 0.0
        self._epoch_at_s = self._stand_at_s = context.scheduler.elapsed_s
        self._expect_leader_within(SILENCE_MAX_S)
        self.opened = spawn(self._open())

    # Identity

    async def _open(self) -> None:
        store, replica_id = self.context.store, _new_replica_id()
        for summary in await store.open(self.state.queue_id | IDENTITY_BIT):
            self._identity_index = at = summary.end_index
            if summary.messages:
                entries, _ = await store.read(summary.log, at - 1, at, ALL, ALL)
                if entries:
                    replica_id, self.promised, was_damaged, self.was_sealed = _IDENTITY.unpack(entries.body())
                    self.is_damaged |= was_damaged
        self.id = replica_id
        if self.is_damaged and not self._removed:
            self._promise(self.promised)
        self.review()

    def _promise(self, epoch: int) -> Future[bool]:
        """From now on no lower epoch is followed. Resolves once our whole identity would outlast a crash."""
        self.promised = max(self.promised, epoch)
        store, record, saved = self.context.store, Batch(), Future[bool]()
        identity = _IDENTITY.pack(self.id, self.promised, self.is_damaged, self._is_sealed)
        record.add(b"", b"", b"\0\0", identity)
        record.stamp(self._identity_index, 0, 0)
        sequence = store.change(ToStore.APPEND, self._identity_log, record)
        older = INDEX_RANGE.pack(0, self._identity_index)
        self._identity_index += 1

        def on_stored(safe: bool) -> None:
            if safe and not self._removed:
                store.change(ToStore.SETTLE, self._identity_log, older)
            saved.resolve(safe and not self._removed)

        store.when_safe(sequence, on_stored)
        return saved

    def seal(self) -> None:
        """The node stops, and its clients have gone. The next promise, after a start, breaks the seal."""
        if self.is_proven and not self._removed:
            self._is_sealed = True
            if self.follower:
                self.follower.close()
            self._promise(self.promised)

    @property
    def _has_no_peer(self) -> bool:
        return self.state.in_sync.keys() <= {self.context.node_id}

    def distrust(self) -> None:
        """The store may have lost entries. Until they are back, this replica vouches for nothing."""
        if not self.id:
            self.is_damaged = True
        elif not (self._removed or self._has_no_peer):
            self.is_damaged = True
            self._promise(self.promised)
            self.doubt()

    def doubt(self) -> None:
        """The log is to be compared with the others' anew."""
        if not self._has_no_peer:
            self._stop()
            self.is_proven, self.follower = False, None
            self.was_sealed = self._is_sealed = False
            # What it knew of senders' batches is kept only if it can still be checked against the log.
            if self.is_damaged or self._preparing or not self._senders.knows_uncommitted:
                self._senders.forget_all()
            self.review()

    def prove(self) -> None:
        """The store safely has all that was confirmed."""
        self.is_proven = True
        if self.is_damaged:
            log.info("the replica of queue %x has been compared and mended", self.state.queue_id)
            self.is_damaged = False
            self._promise(self.promised)

    def remove(self) -> None:
        self._removed = True
        self._stop()
        for stored_id in (self.state.queue_id | IDENTITY_BIT, self.state.queue_id):
            self.context.store.change(ToStore.DELETE, stored_id)

    def _stop(self) -> None:
        if leader := self.leader:
            self.leader = None
            leader.depose()
        if self.follower:
            self.follower.close()

    # State

    def set_state(self, state: QueueState) -> None:
        if state.revision == self.state.revision:
            return
        if state.epoch != self.state.epoch:
            self._epoch_at_s = self.context.scheduler.elapsed_s
            self._expect_leader_within(SILENCE_MAX_S)
        self.state, self.proposal = state, None
        self.review()

    def propose(self, state: QueueState) -> None:
        """One at a time, repeated until the revision moves: only that tells what became of it."""
        now_s = self.context.scheduler.elapsed_s
        if not self.proposal or now_s - self._proposed_at_s >= PROPOSAL_REPEAT_S:
            self.proposal, self._proposed_at_s = self.proposal or state, now_s
            self.context.propose(self.proposal)
        self.review_later()

    def review_later(self) -> None:
        self.context.pace.review_later(self.review)

    @property
    def _is_in_sync(self) -> bool:
        return self.state.in_sync.get(self.context.node_id) == self.id

    def review(self) -> None:
        """Call this whenever a link, or a node's liveness, changes."""
        if self._removed or self._is_sealed or not self.id:
            return
        state, should_lead = self.state, self.state.leader == self.context.node_id
        if self.leader and not (should_lead and state.epoch == self.leader.epoch and self._is_in_sync):
            self._stop()
        if self.proposal:
            self.propose(self.proposal)
        for node in () if self.leader else {*state.replicas} - {self.context.node_id}:
            self.context.wire_to(node, state.queue_id)  # So that an election need not wait for dialling.
        if self.leader:
            self.leader.review()
        elif self._preparing:
            return
        elif self.context.store.failing:  # It could promise nothing, and would only keep others from leading.
            self.review_later()
        elif should_lead and not state.in_sync:
            spawn(self._found())
        elif should_lead and self._is_in_sync:
            if state.epoch > self.promised:
                spawn(self._take_office())
            else:  # We may have led this epoch before a restart, and its indexes cannot be used again.
                self.propose(replace(state, epoch=self.promised + 1))
        elif self._is_in_sync:
            self._consider_standing()
        elif state.in_sync.get(self.context.node_id, LOST) != LOST:
            self._disown()

    def _disown(self) -> None:
        """The set names a replica that this node no longer has, and for which nobody should wait."""
        state, me = self.state, self.context.node_id
        others = {node: replica for node, replica in state.in_sync.items() if node != me}
        if state.leader != me:
            self.propose(replace(state, in_sync=others))
        elif others:
            heir = max(others, key=self.context.is_live)
            self.propose(replace(state, leader=heir, epoch=state.epoch + 1, in_sync=others))
        elif not self.proposal:
            log.error("queue %x has no replica in sync, and waits for force_promote_queue", state.queue_id)
            self.propose(replace(state, in_sync={me: LOST}))

    # Coming to lead

    async def _found(self) -> None:
        """The first in-sync set is this replica alone, with whatever it has."""
        if self.proposal:
            return
        self._preparing = True
        self._stop()
        senders = self._senders
        senders.counts.update(await self.context.make_durable(self.state.queue_id))
        ends = [summary.end_index for summary in await self.context.store.open(self.state.queue_id)]
        used_epoch = max(end % (1 << LANE_SHIFT) for end in (0, *ends)) >> EPOCH_SHIFT
        saved = not self._removed and await self._promise(self.promised)
        self._preparing = False
        state, me = self.state, self.context.node_id
        if saved and state.leader == me and not state.in_sync:
            epoch = max(state.epoch, self.promised, used_epoch) + 1
            self.propose(replace(state, epoch=epoch, in_sync={me: self.id}))
        self.review_later()

    async def _take_office(self) -> None:
        self._preparing = True
        self._stop()
        epoch = self.state.epoch
        await self._check_senders()
        saved = not self._removed and await self._promise(epoch)
        self._preparing = False
        if saved and self.promised == self.state.epoch == epoch and self._is_in_sync:
            self.follower, self.leader = None, Leader(self, self._senders)
            self.leader.start()
            self.review()
        self.review_later()

    async def _check_senders(self) -> None:
        senders, context = self._senders, self.context
        if senders.lacks_a_count:
            senders.forget_all()
        elif senders.uncommitted:
            await senders.check(await context.store.inventory(self.state.queue_id), context.scheduler)

    def _expect_leader_within(self, wait_s: float) -> None:
        self._stand_at_s = self.context.scheduler.elapsed_s + wait_s

    def _consider_standing(self) -> None:
        state, context, now_s = self.state, self.context, self.context.scheduler.elapsed_s
        me, is_led = context.node_id, self.follower and not self.follower.closed
        others = {*state.replicas, *state.in_sync} - {me}
        reached = 1 + sum(context.wire_to(node, state.queue_id) is not None for node in others)
        if reached < min(state.floor, state.minimum):
            self._stand_at_s = float("inf")  # It could commit nothing, and might depose one that can.
            return None
        is_leader_down = not context.is_live(state.leader) and context.is_live(me)
        if is_leader_down:
            self._stand_at_s = min(self._stand_at_s, now_s)
        elif is_led:
            self._stand_at_s = float("inf")
            return None
        else:
            self._stand_at_s = min(self._stand_at_s, now_s + SILENCE_MAX_S)
            if self.promised < state.epoch:  # Its hello may yet come.
                idle_since_s = context.pace.idle_since_s(state.leader, self._epoch_at_s)
                self._stand_at_s = max(self._stand_at_s, idle_since_s + FIRST_HELLO_MAX_S)
        # Each queue orders its candidates differently, which spreads a dead node's queues.
        candidates = sorted(
            node for node in state.in_sync if node != state.leader and (node == me or context.is_live(node))
        )
        turn = (candidates.index(me) + state.queue_id) % len(candidates)
        # One that has just started after a crash would have to wait for the leader's log anyway.
        term_s = 0 if is_leader_down and (self.is_proven or self.was_sealed) else TERM_MIN_S
        if now_s < max(self._stand_at_s, self._epoch_at_s + term_s) + turn * TURN_S:
            return self.review_later()
        in_sync = {node: replica for node, replica in state.in_sync.items() if node != state.leader}
        if len(in_sync) < min(state.floor, state.minimum) or not self.is_proven:
            in_sync = state.in_sync
        self.propose(replace(state, leader=me, epoch=max(state.epoch, self.promised) + 1, in_sync=in_sync))

    # Following

    def _is_fenced(self, epoch: int) -> bool:
        return epoch < max(self.promised, self.state.epoch)

    def on_hello(self, sink: RecordSink, session: int, epoch: int) -> None:
        if self._is_fenced(epoch) or self._is_sealed or not self.id or self.context.store.failing:
            return sink.send(wire.REFUSE, self.state.queue_id, session)
        self._stop()
        follower = self.follower = Follower(self.context, self.state.queue_id, sink, session, epoch)
        self._senders = follower.senders
        self.context.pace.note_greeting(self.state.leader)
        promised = self._promise(epoch)
        promised.then(
            lambda: (
                spawn(follower.introduce(self.id, self.is_damaged)) if promised.result() else follower.close()
            )
        )
        self.review()

    def on_record(
        self, sink: RecordSink, operation: int, subject: int, value: int, content: Batch | bytes
    ) -> None:
        follower = self.follower
        if not follower or follower.closed or follower.sink is not sink:
            return
        if isinstance(content, Batch):
            follower.on_append(lane=subject, entries=content)
        elif operation == wire.CHANGE:
            follower.on_change(lane=subject, operation=value, payload=content)
        elif operation == wire.SENDER:
            follower.on_sender(sender=subject, count=value)
        elif operation == wire.FETCH:
            follower.on_fetch(lane=subject, wanted=content)
        elif operation == wire.GOODBYE:
            follower.senders.lacks_a_count = False  # Those entries were no sender's.
            follower.end()
            self.review()
        elif operation == wire.EQUAL:
            store = self.context.store
            if self.is_damaged:
                store.when_safe(
                    store.sequence, lambda safe: self.prove() if safe and not follower.closed else None
                )
            else:
                self.prove()
        else:
            raise ValueError(f"a leader sent the operation {operation}")

    def on_link_closed(self, sink: RecordSink) -> None:
        """A closed link is the first news of a dead leader, and comes long before its lease ends."""
        if self.follower and self.follower.sink is sink and not self.follower.closed:
            self.follower.end()
            if self.follower.epoch >= self.state.epoch:
                self._expect_leader_within(0)
            self.review()
