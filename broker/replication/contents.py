"""What this node's replica of a queue holds, for an operator who gives up the others."""

from broker.calls.cluster_protocol import ReplicaContents
from broker.ipc.store_protocol import log_id
from broker.native.batch import ALL
from broker.queues.store_client import StoreClient
from broker.replication import ranges
from broker.scheduling import Scheduler


async def read(store: StoreClient, scheduler: Scheduler, queue_id: int, priority_max: int) -> ReplicaContents:
    count = newest_ms = 0
    for lane, held in (await ranges.by_lane(await store.inventory(queue_id), scheduler)).items():
        if lane <= priority_max:  # The others hold dead letters, which have no time.
            count += sum(end - first for first, end in held)
            end = held[-1][1]
            if last := (await store.read(log_id(queue_id, lane), end - 1, end, ALL, ALL)).entries:
                newest_ms = max(newest_ms, last.entry(0).enqueued_ms)
    return ReplicaContents(count, newest_ms)
