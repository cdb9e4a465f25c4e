"""One attempt at handing dead letters to the queues behind a dead-letter exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.death_history import Deceased, History, turn_into_letter
from broker.queues.forwarding import Shipment
from broker.queues.parking import NO_ROUTE, Note, ParkedLane


@dataclass
class Blocked:
    """The letters that must wait for one target."""

    obstacle: str
    positions: list[int] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


async def attempt(
    context: QueueContext,
    record: Queue,
    settings: QueueSettings,
    entries: Batch,
    notes: list[Note],
    waited_for: Mapping[int | None, ParkedLane],
    on_cycle: Callable[[], object],
) -> dict[int, Blocked]:
    """By target. None is offered to a target that earlier letters wait for. `entries` stays as it is."""
    if (exchange := settings.dead_letter_exchange) is None:
        return {}
    insist, unix_s = settings.dead_letter_strategy == "at-least-once", context.scheduler.unix_ms // 1000
    letters, known = Batch(), dict[Deceased, History]()
    entries.copy_to(letters)
    shipment, blocked, target_counts = Shipment(context, letters), dict[int, Blocked](), []
    for position, note in enumerate(notes):
        visited = turn_into_letter(letters, position, record.name, settings, note.reason, unix_s, known)
        routed = context.directory.resolve(record.vhost, exchange, letters.envelope(position)) or []
        targets = [target for target in routed if target.name not in visited]
        if len(targets) < len(routed):
            on_cycle()
        if note.target:
            own = [target for target in targets if target.id == note.target]
            targets = own if own or note.is_covered else targets
        target_counts.append(len(targets) if routed else 1)
        if insist and not routed:
            obstacle = f"a route from exchange '{exchange}'"
            blocked.setdefault(NO_ROUTE, Blocked(obstacle)).positions.append(position)
        for target in targets:
            if lane := waited_for.get(target.id):
                blocked.setdefault(target.id, Blocked(lane.obstacle)).positions.append(position)
            else:
                shipment.add(position, (target,))
    for queue, positions, is_full in await shipment.attempt(insist=insist):
        obstacle = f"room in queue '{queue.name}'" if is_full else f"a confirm from queue '{queue.name}'"
        blocked[queue.id] = Blocked(obstacle, positions)
    _write_notes(blocked, notes, target_counts)
    return blocked


def _write_notes(blocked: dict[int, Blocked], notes: list[Note], target_counts: list[int]) -> None:
    """Of a letter that no target has, one copy stays uncovered, and takes any route should its own go."""
    for target, waiting in blocked.items():
        for position in waiting.positions:
            target_counts[position] -= 1
            is_covered = target != NO_ROUTE and (notes[position].is_covered or target_counts[position] > 0)
            waiting.notes.append(Note(notes[position].reason, target, is_covered))
