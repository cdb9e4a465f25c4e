"""The replicas of quorum queues, and the spreading of leaders."""

from typing import Literal

import msgspec
from starlette.responses import Response

from broker.definitions.kinds import KINDS
from broker.management.answering import Refusal, as_json, not_found
from broker.management.api.call import ADMINISTRATOR, Call, Row
from broker.management.api.routes import endpoint


class _Replica(msgspec.Struct):
    node: str
    membership: Literal["promotable", "voter"] = "promotable"  # Either counts once it has caught up.


class _Growth(msgspec.Struct):
    vhost_pattern: str
    queue_pattern: str
    strategy: Literal["all", "even"]
    membership: Literal["promotable", "voter"] = "promotable"


async def _require_allowed(call: Call, node: str | None = None) -> None:
    if call.backend.management.replica_operations_disabled:
        raise Refusal(405, "Broker settings disallow quorum queue replica operations.")
    if node is not None and node not in (await call.monitor.refresh()).own.members:
        raise not_found()


@endpoint("POST", "queues/quorum/{vhost}/{name}/replicas/add", tag=ADMINISTRATOR)
async def add_replica(call: Call, **names: str) -> None:
    await _require_allowed(call)
    await call.perform("add_replica", node=(await call.body(_Replica)).node, **names)


@endpoint("DELETE", "queues/quorum/{vhost}/{name}/replicas/delete", tag=ADMINISTRATOR)
async def delete_replica(call: Call, **names: str) -> Response:
    await _require_allowed(call)
    await call.perform("delete_replica", node=(await call.body(_Replica)).node, **names)
    return Response(status_code=202)


@endpoint("POST", "queues/quorum/replicas/on/{node}/grow", tag=ADMINISTRATOR)
async def grow(call: Call, node: str) -> None:
    await _require_allowed(call, node)
    given = msgspec.structs.asdict(await call.body(_Growth))
    del given["membership"]
    await call.perform("grow", node=node, **given)


@endpoint("DELETE", "queues/quorum/replicas/on/{node}/shrink", tag=ADMINISTRATOR)
async def shrink(call: Call, node: str) -> Response:
    await _require_allowed(call, node)
    await call.perform("shrink", node=node)
    return Response(status_code=202)


@endpoint("GET", "queues/quorum/{vhost}/{name}/status")
async def get_status(call: Call, vhost: str, name: str) -> list[Row] | Response:
    (queue,) = await call.perform("list_queues", vhost=vhost, name=name)
    if not KINDS[queue["type"]].has_majority:
        return as_json({"status": "failed", "reason": "classic_queue_not_supported"}, 503)
    return [
        {
            "Node Name": one["node"],
            "Raft State": one["role"] if one["node"] in queue["online"] else "noproc",
            "Membership": "voter" if one["status"].endswith("in sync") else "promotable",
            "Messages Behind": one["messages_behind"],
        }
        for one in await call.perform("list_replicas", vhost=vhost, name=name)
    ]


@endpoint("POST", "rebalance/queues", tag=ADMINISTRATOR)
async def rebalance(call: Call) -> None:
    await call.perform("rebalance")
