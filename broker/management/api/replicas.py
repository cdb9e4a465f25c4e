"""The replicas of quorum queues, and the spreading of leaders."""

from starlette.responses import Response

from broker.definitions.records import QUORUM
from broker.management.answering import as_json
from broker.management.api.call import ADMINISTRATOR, Call, Row
from broker.management.api.routes import endpoint


@endpoint("GET", "queues/quorum/{vhost}/{name}/status")
async def get_status(call: Call, vhost: str, name: str) -> list[Row] | Response:
    (queue,) = await call.perform("list_queues", vhost=vhost, name=name)
    if queue["type"] != QUORUM:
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
