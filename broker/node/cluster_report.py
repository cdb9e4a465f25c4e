"""What `cluster_status` says on a member."""

import contextlib
from typing import TYPE_CHECKING, Any, Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls.operations import Perform
from broker.cluster.calls import dial
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.health import Health, read_health
from broker.cluster.keys import NodeRecord
from broker.cluster.membership.local_member import LocalMember
from broker.ipc.control import PeerGone

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

ANSWER_S: Final = 3.0


async def report(supervisor: "Supervisor", local: LocalMember) -> dict[str, Any]:
    health: Health | None = None
    context = (await local.proven()).client_context
    with contextlib.suppress(EtcdError):
        await local.read_nodes()
        health = await read_health(local.etcd)
    nodes = sorted(local.membership.nodes, key=lambda node: node.name)
    voters = [node for node in nodes if node.voter]
    answers: dict[str, Any] = {}

    async def ask(node: NodeRecord) -> None:
        with contextlib.suppress(PeerGone, AmqpError), trio.move_on_after(ANSWER_S):
            async with dial(node.host, node.link_port, context) as peer:
                answer = await peer.ask(Perform("describe_node"))
                if answer["generation"] == local.membership.generation and answer["name"] == node.name:
                    answers[node.name] = answer

    async with trio.open_nursery() as nursery:
        for node in local.membership.others:
            nursery.start_soon(ask, node)
        answers[local.node.name] = await supervisor.perform("describe_node", {})
        answering = await local.answering(voters) if health else {}
    running = {name: answers[name] for name in sorted(answers) if answers[name]["is_running"]}
    live = {node.name: health.live[node.node_id] for node in nodes if health and node.node_id in health.live}
    cut_off = [name for name in live if name not in answers]
    spare_votes = max(len(answering) - len(voters) // 2 - 1, 0)
    known = {capability for node in nodes for capability in node.capabilities}
    return {
        "cluster_name": next(
            (one["cluster_name"] for one in running.values() if one["cluster_name"]), local.node.name
        ),
        "disk_nodes": [node.name for node in nodes if node.type == "disc"],
        "ram_nodes": [node.name for node in nodes if node.type == "ram"],
        "running_nodes": list(running),
        "versions": {name: one["versions"] for name, one in running.items()},
        "cpu_cores": {name: one["cores"] for name, one in running.items() if "cores" in one},
        "maintenance_status": {
            name: "marked for maintenance" if one.draining else "not under maintenance"
            for name, one in live.items()
        },
        "partitions": {local.node.name: cut_off} if cut_off else {},
        "alarms": [
            {"type": "resource_limit", "resource": resource, "node": name}
            for name, one in live.items()
            for resource in one.alarms
        ],
        "listeners": {name: one["listeners"] for name, one in running.items()},
        "older_nodes": [node.name for node in nodes if set(node.capabilities) < known],
        "witnesses": [node.name for node in nodes if node.witness],
        "etcd": {
            "has_majority": health is not None,
            "outside": list(local.settings.etcd_endpoints),
            "voters": [node.name for node in voters],
            "answering": [node.name for node in answering],
            "leader": next((node.name for node, leads in answering.items() if leads), None),
            "failures_survivable": None if local.membership.outside_etcd else spare_votes,
            "generation": local.membership.generation,
        },
        "stalled_queues": health.stalled if health else [],
    }
