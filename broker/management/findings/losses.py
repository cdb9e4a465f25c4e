"""Messages that a node's store has lost, until the operator accepts that."""

from collections.abc import Iterator

from broker.calls.loss_report import ACCEPT_COMMAND, LossReport
from broker.calls.protocol import PERSISTENT_STORE
from broker.management.findings.finding import CRITICAL, WARNING, Finding, Subject
from broker.management.mirror import Mirror


class LossWatch:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._reports: dict[str, LossReport] = {}  # By node. A store that is slow to answer gives none.

    def examine(self) -> Iterator[Finding]:
        known, self._reports = self._reports, {}
        for node in self._mirror.nodes.values():
            store = node.stores.get(PERSISTENT_STORE)
            if store and store.has_losses and (report := node.lost or known.get(node.name)):
                self._reports[node.name] = report
                yield from _describe(node.name, report)


def _describe(node: str, report: LossReport) -> Iterator[Finding]:
    remedy = f"Find out what happened to the files. Then run '{ACCEPT_COMMAND}' on {node}."
    is_mended = len(report.queues) == report.queue_count and all(q.has_other_replica for q in report.queues)
    severity = WARNING if is_mended and report.is_exact else CRITICAL
    summary = f"The message store of {node} lost {report.total}: {report.cause}."
    yield Finding("store_incomplete", severity, summary, remedy, Subject("node", None, node), node)
    for loss in report.queues:
        summary = f"On {node}, {report.describe(loss)}."
        severity = WARNING if loss.has_other_replica else CRITICAL
        subject = Subject(loss.kind, loss.vhost, loss.name)
        yield Finding("messages_lost", severity, summary, remedy, subject, node, loss.messages)
