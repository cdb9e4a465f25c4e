"""One attempt at handing a batch of messages from a queue to the queues that they are routed to."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from broker.definitions.records import Queue
from broker.native import relaying
from broker.native.batch import Batch
from broker.queues.context import Directory
from broker.queues.links import KEPT_IF_REFUSED
from broker.queues.parking import NO_ROUTE, Note, ParkedLane
from broker.scheduling import Future


class Answer(Future[tuple[bool, Sequence[int]]]):
    """A receipt that can be awaited."""

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        self.resolve((safe, refused_tags))


Addressed = Iterator[tuple[int, list[Queue]]]  # How many messages in a row go to which queues.
# Messages that are alike in these and in their routes go the same way, unless bindings read other headers.
KEY_HEADERS: Final = relaying.header_names("CC", "BCC")


class RunRouter:
    """Routes runs of like messages. It remembers its answers, so it must not outlive the turn."""

    def __init__(self, directory: Directory, vhost: str, exchange: str) -> None:
        self._directory, self._vhost, self._exchange = directory, vhost, exchange
        self._known: dict[Hashable, list[Queue]] = {}

    def route(self, messages: Batch, first: int, count: int, likeness: Hashable) -> Addressed:
        """`likeness` stands for all that `Directory.resolve_run` asks to be the same."""
        at, end = first, first + count
        while at < end and likeness not in self._known:
            queues, holds = self._directory.resolve_run(self._vhost, self._exchange, messages.envelope(at))
            if holds:
                self._known[likeness] = queues
            else:
                yield 1, queues
                at += 1
        if at < end:
            yield end - at, self._known[likeness]


class Routing(NamedTuple):
    # Gives the messages in [first, end) the form in which they go, and yields their queues. None is no route.
    address: Callable[[Batch, int, int, Note], Iterator[tuple[int, list[Queue] | None]]]
    exchange: str
    insists: bool = False  # Otherwise a message that has no route, or that a full queue refuses, is dropped.
    on_dropped: Callable[[int, str], None] = lambda count, cause: None


@dataclass
class Blocked:
    """The messages that must wait for one target."""

    obstacle: str
    positions: list[int] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


async def ship(
    directory: Directory,
    routing: Routing,
    entries: Batch,
    notes: list[Note],
    waited_for: Mapping[int | None, ParkedLane],
) -> dict[int, Blocked]:
    """By target. None is offered to a target that earlier ones wait for. `entries` stays as it is."""
    messages, parcels, blocked = Batch(), dict[int, tuple[Queue, list[int]]](), dict[int, Blocked]()
    entries.copy_to(messages)
    target_counts: list[int] = []
    for note, run, targets in _addressed(routing, messages, notes):
        if targets is None and routing.insists:
            obstacle = f"a route from exchange '{routing.exchange}'"
            blocked.setdefault(NO_ROUTE, Blocked(obstacle)).positions.extend(run)
        elif targets is None:
            routing.on_dropped(len(run), "no queue is bound for them")
        if targets and note.target:
            own = [target for target in targets if target.id == note.target]
            targets = own if own or note.is_covered else targets
        target_counts += [len(targets or ())] * len(run)
        for target in targets or ():
            if lane := waited_for.get(target.id):
                blocked.setdefault(target.id, Blocked(lane.obstacle)).positions.extend(run)
            else:
                parcels.setdefault(target.id, (target, []))[1].extend(run)
    first_tag = KEPT_IF_REFUSED if routing.insists else 0
    answers = [send(directory, queue, _parcel(messages, at), first_tag) for queue, at in parcels.values()]
    for (queue, positions), answer in zip(parcels.values(), answers, strict=True):
        safe, refused_tags = await answer
        if not safe:
            blocked[queue.id] = Blocked(f"a confirm from queue '{queue.name}'", positions)
        elif refused_tags and routing.insists:
            refused = [positions[tag - first_tag] for tag in refused_tags]
            blocked[queue.id] = Blocked(f"room in queue '{queue.name}'", refused)
        elif refused_tags:
            routing.on_dropped(len(refused_tags), f"queue '{queue.name}' refuses them")
    _write_notes(blocked, notes, target_counts)
    return blocked


def _addressed(
    routing: Routing, messages: Batch, notes: list[Note]
) -> Iterator[tuple[Note, range, list[Queue] | None]]:
    at = 0
    for note, alike in itertools.groupby(notes):
        for count, targets in routing.address(messages, at, at + len(list(alike)), note):
            yield note, range(at, at + count), targets
            at += count


def _parcel(messages: Batch, positions: list[int]) -> Batch:
    """The positions rise."""
    if positions[-1] - positions[0] >= len(positions):
        return messages.copy_of(positions)
    parcel = Batch()
    messages.copy_to(parcel, positions[0], len(positions))
    return parcel


def send(directory: Directory, queue: Queue, parcel: Batch, first_tag: int) -> Answer:
    """Empties `parcel`, whose messages are tagged from `first_tag`."""
    outgoing, answer = Batch(), Answer()
    parcel.lend(outgoing, Batch(), len(parcel), first_tag)
    directory.link_to(queue).enqueue(queue.id, outgoing, answer)
    return answer


def _write_notes(blocked: dict[int, Blocked], notes: list[Note], target_counts: list[int]) -> None:
    """Of a message that no target has, one copy stays uncovered, and takes any route should its own go."""
    for target, waiting in blocked.items():
        for position in waiting.positions:
            target_counts[position] -= 1
            is_covered = target != NO_ROUTE and (notes[position].is_covered or target_counts[position] > 0)
            waiting.notes.append(Note(notes[position].reason, target, is_covered))
