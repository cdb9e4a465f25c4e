"""Why publishers are blocked."""

from broker.management.findings.finding import Guarded, OfNodes, Text, counted, size
from broker.management.mirror import Mirror
from broker.node.samples import NodeSample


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
    return summary, f"Drain or purge the largest queues, or {'; '.join(remedies[alarm] for alarm in alarms)}."
