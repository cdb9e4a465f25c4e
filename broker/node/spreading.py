"""Takes committed changes of definitions to the workers, in slices between which they serve their clients."""

from collections import defaultdict

from broker.bounds import BOUNDS
from broker.calls import protocol
from broker.definitions.records import Change, Policy, Queue
from broker.definitions.registry import BaseRegistry
from broker.ipc.trio_control import gather, wait_for
from broker.node.mode import RunningNode
from broker.node.topology_feed import FeedWriter
from broker.scheduling import all_done, slices


async def on_single_node(
    app: RunningNode, registry: BaseRegistry, feed: FeedWriter, changes: list[Change]
) -> None:
    if await feed.spread(changes):
        return
    for piece in slices(changes, BOUNDS.slice_count):
        await _host_new_queues(app, piece)
    await _apply(app, registry, changes)


async def on_member(app: RunningNode, registry: BaseRegistry, changes: list[Change]) -> None:
    """A member's workers host a queue by its state, which has gone ahead."""
    await _apply(app, registry, changes)
    await wait_for(registry.policies_in_force)  # Other nodes take its word that a revision is in force.


async def _apply(app: RunningNode, registry: BaseRegistry, changes: list[Change]) -> None:
    for piece in slices(changes, BOUNDS.slice_count):
        await app.ask_workers(protocol.Apply(piece))
    if any(isinstance(change.record, Policy) for change in changes):
        registry.note_policies(all_done(app.tell(app.workers, protocol.ApplyPolicies())))


async def _host_new_queues(app: RunningNode, changes: list[Change]) -> None:
    new_queues: defaultdict[int | None, list[Queue]] = defaultdict(list)
    for change in changes:
        if isinstance(change.record, Queue) and not change.removed:
            new_queues[change.record.owner].append(change.record)
    hosting = [
        app.tell([app.workers[owner or 0]], protocol.Host(queues)) for owner, queues in new_queues.items()
    ]
    await gather(answer for answers in hosting for answer in answers)
