"""Why publishers are blocked, and who holds the memory."""

import heapq
from typing import Final

from broker.calls.samples import NodeSample
from broker.management.findings.finding import Guarded, OfClient, OfNodes, OfVhost, Text, counted, size
from broker.management.mirror import Mirror

HOLDERS_MAX: Final = 3  # Of queues, and of connections.
HELD_SIZE_MIN: Final = 1 << 20


def _holders(mirror: Mirror, node: NodeSample) -> list[tuple[int, Guarded]]:
    """Each with its size, the largest first."""
    queues = (seen.sample for seen in mirror.queues.values() if seen.node == node.name)
    connections = (seen.report for seen in mirror.connections.values() if seen.node == node.name)
    found = []
    for queue in heapq.nlargest(HOLDERS_MAX, queues, key=lambda one: one.report.memory):
        text = f" Queue '{queue.name}' in vhost '{queue.vhost}' holds {size(queue.report.memory)}."
        found.append((queue.report.memory, Guarded(OfVhost(queue.vhost), text)))
    for one in heapq.nlargest(HOLDERS_MAX, connections, key=lambda one: one.memory):
        uncommitted = sum(channel.uncommitted for channel in one.channels)
        what = f", with {counted(uncommitted, 'uncommitted message')}" if uncommitted else ""
        text = f" Connection {one.name} of user '{one.user}' holds {size(one.memory)}{what}."
        found.append((one.memory, Guarded(OfClient(one.user), text)))
    return sorted((one for one in found if one[0] >= HELD_SIZE_MIN), key=lambda one: -one[0])


def describe_alarms(mirror: Mirror, node: NodeSample) -> tuple[Text, Text]:
    figures = {
        "memory": f" ({size(node.memory)} used, limit {size(node.memory_limit)})",
        "disk": f" ({size(node.disk_free)} free, limit {size(node.disk_free_limit)})",
    }
    remedies = {
        "memory": "raise vm_memory_high_watermark",
        "disk": "free disk space, or lower disk_free_limit",
    }
    alarms = [alarm for alarm in figures if alarm in node.alarms]
    summary: list[Text] = ["Publishers are blocked by"]
    for position, alarm in enumerate(alarms):
        summary += [" and" if position else "", f" the {alarm} alarm", Guarded(OfNodes(), figures[alarm])]
    blocked = sum(seen.report.state == "blocked" for seen in mirror.connections.values())
    summary += [f" on {node.name}.", Guarded(OfNodes(), f" Waiting: {counted(blocked, 'connection')}.")]
    holders = [text for _, text in _holders(mirror, node)] if "memory" in alarms else []
    first: Text = "Drain or purge the largest queues"
    if holders and isinstance(holders[0].secret, OfClient):
        first = Guarded(holders[0].secret, "Close the connection that holds most", str(first))
    return [*summary, *holders], [first, f", or {'; '.join(remedies[alarm] for alarm in alarms)}."]
