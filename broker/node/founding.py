"""A single node founds a cluster. If it is running it goes on running, and its clients stay.

Definitions stand still meanwhile. Until the node's record says that it is a member, nothing that serves
clients has changed, so a failure or a crash leaves a single node. After that nothing can fail.
"""

import logging

from msgspec.structs import replace

from broker.amqp.errors import AmqpError
from broker.cluster.definitions import import_records
from broker.cluster.errors import ClusterError, NotReady
from broker.cluster.membership import joining
from broker.cluster.membership.local_member import LocalMember
from broker.definitions.records import Queue, Record
from broker.definitions.registry import Registry
from broker.definitions.storage import StorageError
from broker.node.application import DRAINED, Application
from broker.node.cluster_service import ClusterService

log = logging.getLogger("leveret.cluster")


async def found(local: LocalMember, app: Application | None) -> None:
    """`app` must neither start nor stop meanwhile. Raises ClusterError, and the node is then as before."""
    try:
        await joining.begin_founding(local)
        await (_finish_while_running(local, app) if app else joining.finish_founding(local))
    except Exception as error:
        if not local.is_member:
            await joining.undo_founding(local)
        if isinstance(error, StorageError | OSError | AmqpError):
            kind = NotReady if isinstance(error, NotReady) else ClusterError
            raise kind(f"{local.environment.node_name} cannot found a cluster: {error}") from None
        raise


async def _finish_while_running(local: LocalMember, app: Application) -> None:
    single, member = app.registry, ClusterService(app, local)
    assert isinstance(single, Registry)
    async with single.settled:
        records = [_kept_in_its_worker(record, len(app.workers)) for record in single.catalog.records()]
        await local.patiently(lambda: import_records(local.etcd, records, member.node_id))
        async with member.on_trial(), member.registry.settled:
            local.amend(step=None)
            app.become_member(member)
            member.enter_workers(is_drained=DRAINED in app.suspensions)
            single.forward_to(member.registry)
    log.info("This node has founded a cluster, and kept its clients")


def _kept_in_its_worker(record: Record, workers: int) -> Record:
    """A single node spreads its queues evenly, and a member by their ids."""
    if not isinstance(record, Queue) or record.exclusive_to or record.owner is None:
        return record
    return replace(record, worker_shift=(record.owner - record.id) % workers)
