"""What clients were told about each message, and what follows from that.

Timing is the node's own, so this predicts nothing. It checks that what happened is allowed: a message is
never in two places, and one that the node answered for comes out, unless a rule lets it vanish.
"""

import enum
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tests.features.mixes.estate import Queue

ACK, REQUEUE, REJECT = "ack", "requeue", "reject"


class Fate(enum.Enum):
    WITHHELD = "its transaction was not committed"
    UNKNOWN = "it was sent"
    ARRIVED = "the node acted on it, and gave no confirm"
    TAKEN = "it was confirmed or committed"
    REFUSED = "it was nacked"


@dataclass(eq=False)
class Message:
    number: int
    size: int
    queues: list[Queue]
    persistent: bool
    priority: int | None = None
    expiration_ms: int | None = None
    delay_ms: int | None = None
    key: str | None = None
    generation: int = 0  # How many relays it has behind it.
    fate: Fate = Fate.UNKNOWN
    sender: object = None
    stops_before: int = 0
    met_deletion: bool = False  # Of a queue that it may have been in, or on its way to.
    met_crash: bool = False  # It may then come twice, and only a confirm or a commit vouches for it.

    @property
    def body(self):
        return (b"%d," % self.number * self.size)[: self.size]


@dataclass(eq=False)
class Delivery:
    copy: "Copy"
    queue: Queue
    holder: object
    redelivered: bool
    outcome: str | None = None
    certain: bool = False  # The node has shown that it acted on the outcome.
    # All that its connection had published when it was settled: a list, and how far it went.
    published: tuple[list, int] = ((), 0)

    def __repr__(self):
        flags = (
            " redelivered" * self.redelivered + f" {self.outcome or 'held'}" + " for certain" * self.certain
        )
        return f"<from {self.queue.name} to {self.holder}{flags}>"


@dataclass(eq=False)
class Copy:
    """A message that went, or may have gone, into one queue."""

    message: Message
    entry: Queue
    deliveries: list[Delivery] = field(default_factory=list)

    @property
    def is_consumed(self):
        return any(one.outcome == ACK for one in self.deliveries[0 if self.message.met_crash else -1 :])

    def __repr__(self):
        message = self.message
        shown = (
            "size",
            "persistent",
            "priority",
            "expiration_ms",
            "delay_ms",
            "key",
            "sender",
            "stops_before",
        )
        facts = ", ".join(
            f"{name} {getattr(message, name)}" for name in shown if getattr(message, name) is not None
        )
        title = f"message {message.number} for {self.entry.name}"
        return f"{title} ({facts}; {message.fate.value}) {self.deliveries}"


class Ledger:
    def __init__(self, queues):
        self._second = next((one for one in queues if one.source), None)
        self.messages = []
        self.copies = {}  # By the message's number and the name of the queue.
        self.stops = 0
        self.is_stopping = False
        self.purged = Counter()  # By queue.
        self._twins = defaultdict(list)  # By queue and de-duplication key.

    def add(self, **facts):
        message = Message(len(self.messages), stops_before=self.stops, **facts)
        self.messages.append(message)
        for queue in message.queues:
            copy = self.copies[message.number, queue.name] = Copy(message, queue)
            if message.key:
                self._twins[queue, message.key].append(copy)
        return message

    # As things happen

    def note_crash(self):
        self.stops += 1
        for copy in self.copies.values():
            copy.message.met_crash = True

    def note_deletion(self, queue):
        for copy in self.copies.values():
            copy.message.met_deletion |= (
                queue in (copy.entry.source or copy.entry).chain or queue is copy.entry
            )

    def _second_copy(self, copy):
        """It is owed from the moment that the message is known to have died in the source."""
        name = copy.message.number, f"{copy.entry.name} to {self._second.name}"
        if name not in self.copies:
            message = copy.message
            fate = Fate.UNKNOWN if message.met_crash and message.fate != Fate.TAKEN else Fate.TAKEN
            self.copies[name] = Copy(replace(message, fate=fate, delay_ms=None, key=None), self._second)
        return self.copies[name]

    def deliver(self, body, entry, queue, holder, redelivered):
        """`entry` names the queue that it first went into."""
        copy = self.copies.get((int(body.partition(b",")[0]), entry))
        if copy and self._second and (source := self._second.source) in copy.entry.chain:
            if queue is self._second:
                copy = self._second_copy(copy)
            elif queue in source.target.chain:
                self._second_copy(copy)
        assert copy and queue in copy.entry.chain, f"astray: {body[:20]} of {entry} came out of {queue.name}"
        assert body == copy.message.body, f"damaged: {copy}"
        delivery = Delivery(copy, queue, holder, redelivered)
        copy.deliveries.append(delivery)
        self._check_course(copy, while_open=True)
        if queue.deduplicates and copy.message.key:
            held = [one for one in self._twins[queue, copy.message.key] if self._is_held_from(one, queue)]
            assert sum(not one.message.met_crash for one in held) <= 1, f"not de-duplicated: {held}"
        return delivery

    @staticmethod
    def _is_held_from(copy, queue):
        last = copy.deliveries[-1] if copy.deliveries else None
        return last and last.queue is queue and not last.outcome and last.holder.is_safe

    @staticmethod
    def _check_course(copy, while_open=False):
        fate, deliveries = copy.message.fate, copy.deliveries
        assert not (deliveries and fate == Fate.WITHHELD), f"delivered without a commit: {copy}"
        if not deliveries or copy.message.met_crash:
            return
        if fate == Fate.REFUSED:
            onward = copy.entry.overflow == "reject-publish-dlx" and deliveries[0].queue is not copy.entry
            assert onward, f"refused, and yet delivered: {copy}"
        for old, new in list(itertools.pairwise(deliveries))[-1 if while_open else 0 :]:
            # Until a connection ends, what it holds stays with it, and what it has sent will be acted on.
            binding = old.certain or (while_open and old.holder.is_safe)
            assert not (binding and old.outcome in (None, ACK)), f"doubled: {copy}"
            assert new.queue in old.queue.chain, f"doubled, since it went backwards: {copy}"
            if new.queue is old.queue:
                assert not (binding and old.outcome == REJECT), f"doubled, since it was rejected: {copy}"
                assert new.redelivered, f"not flagged as redelivered: {copy}"

    # In the end

    def _may_go_with_the_node(self, message):
        if message.met_crash and message.fate != Fate.TAKEN:
            return True
        return not message.persistent and message.stops_before < self.stops

    def _may_vanish(self, copy):
        """By a rule other than a purge."""
        message, entry = copy.message, copy.entry
        last = copy.deliveries[-1].queue if copy.deliveries else entry
        if self._may_go_with_the_node(message) or message.met_deletion or last.may_drop_letters:
            return True
        if copy.deliveries:
            return False
        if entry.overflow == "reject-publish" and (message.fate != Fate.TAKEN or message.delay_ms):
            return True
        return bool(message.key) and (
            self.purged[entry] > 0
            or any(
                one.queue is entry and one.outcome in (ACK, REJECT)
                for twin in self._twins[entry, message.key]
                for one in twin.deliveries
            )
            # Without a confirm nobody was promised that it is safer than its twin.
            or (
                message.fate != Fate.TAKEN
                and any(self._may_go_with_the_node(twin.message) for twin in self._twins[entry, message.key])
            )
        )

    def _may_be_purged(self, copy):
        last = copy.deliveries[-1].queue if copy.deliveries else copy.entry
        return any(self.purged[queue] for queue in last.chain)

    def _vouched_for(self):
        """An ack that took effect shows that all which its connection had published before was taken."""
        ends = {}
        for copy in self.copies.values():
            if copy.is_consumed and not (self._may_vanish(copy) or self._may_be_purged(copy)):
                published, end = copy.deliveries[-1].published
                ends[id(published)] = published, max(end, ends.get(id(published), ((), 0))[1])
        return {message for published, end in ends.values() for message in published[:end]}

    def missing(self):
        """Those that must still come out."""
        vouched = self._vouched_for()
        owed = [
            copy
            for copy in self.copies.values()
            if not copy.is_consumed
            and (
                copy.deliveries
                or copy.message.fate in (Fate.ARRIVED, Fate.TAKEN, Fate.REFUSED)
                or copy.message in vouched
            )
            and not self._may_vanish(copy)
        ]
        purged = [copy for copy in owed if self._may_be_purged(copy)]
        return owed if len(purged) > self.purged.total() else [c for c in owed if not self._may_be_purged(c)]

    def close(self):
        for copy in self.copies.values():
            self._check_course(copy)
        unseen = [c for c in self.copies.values() if not (c.is_consumed and c.deliveries[-1].certain)]
        count = sum(map(self._may_be_purged, unseen))
        # After a crash, and for a second copy that nobody saw, we cannot tell how many there were.
        is_unknown = any(message.met_crash for message in self.messages) or self.purged[self._second]
        assert is_unknown or count >= self.purged.total(), (
            f"doubled: purges took {self.purged}, and only {count} are gone"
        )
