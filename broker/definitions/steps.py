"""Large deletions go in steps, between which other clients' declares are served."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from broker.amqp.errors import AmqpError
from broker.definitions import requests, topology
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit
from broker.definitions.import_plan import STEP_ENTRIES, WHOLE_ENTRIES_MAX
from broker.definitions.records import Binding, Exchange, InVhost, Queue
from broker.definitions.registry import BaseRegistry
from broker.scheduling import Future, slices, spawn


def in_steps(
    registry: BaseRegistry, amendment: requests.Amendment, finish: Callable[[], Future[None]]
) -> Future[None]:
    """Removes most of what would go with `amendment`, if that is much. `finish` proposes the amendment."""
    parts = _parts(registry.catalog, amendment)
    if len(parts) <= WHOLE_ENTRIES_MAX:
        return finish()

    async def run() -> None:
        for some in slices(parts, STEP_ENTRIES):
            with contextlib.suppress(AmqpError):  # The amendment itself does the rest, or is refused.
                await registry.propose(partial(remove, some))
        await finish()

    return spawn(run(), Exception)


def _parts(catalog: Catalog, amendment: requests.Amendment) -> Sequence[Binding | Queue]:
    if isinstance(amendment, requests.DeleteExclusiveQueues):
        return list(catalog.exclusive_queues.get(amendment.connection, ()))
    if isinstance(amendment, requests.DeleteExchange) and not amendment.if_unused:
        vhost = catalog.vhosts.get(amendment.vhost)
        if vhost and not topology.is_standard(amendment.name):
            return list(vhost.bindings_from.get(amendment.name, ()))
    return ()


def remove(some: Sequence[InVhost], edit: Edit) -> None:
    """One step. What has gone meanwhile is passed over."""
    for record in some:
        if isinstance(record, Queue):
            topology.delete_queue(edit, record.id)
        elif isinstance(record, Exchange):
            topology.delete_exchange(edit, record.vhost, record.name)
        elif isinstance(record, Binding) and topology.is_bound(edit.catalog.vhost(record.vhost), record):
            edit.remove(record)
