"""A lost majority, replicas that are behind or stalled, and how many more failures can be survived."""

from broker.calls.samples import QueueBehind, Redundancy
from broker.definitions.kinds import KINDS
from broker.management.findings.finding import CRITICAL, WARNING, Finding, Subject, counted
from broker.management.mirror import Mirror


def _more_failures(count: int) -> str:
    return counted(count, "more failure") if count else "no more failures"


def describe_redundancy(redundancy: Redundancy | None) -> str:
    """Sentences to follow the news that a node is down."""
    text = ""
    if redundancy and redundancy.spare_voters is not None:
        text += f" The cluster can survive {_more_failures(redundancy.spare_voters)}."
    if redundancy and redundancy.queues_at_minimum:
        text += f" Replicated queues that one more failure would stall: {redundancy.queues_at_minimum:,}."
    return text


class ReplicaWatch:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._behind: set[tuple[str, str, str]] = set()

    def examine(self) -> list[Finding]:
        if not (redundancy := self._mirror.own.redundancy):
            return []
        if not redundancy.has_majority:
            node = self._mirror.own.name
            summary = (
                f"Node {node} reaches no majority: definitions cannot change, and no queue can fail over."
            )
            remedy = "Start the missing nodes, or mend the network. 'leveretctl cluster_status' says more."
            return [Finding("no_majority", CRITICAL, summary, remedy, Subject("node", None, node), node)]
        # A new queue's replicas take a moment, so one sample is no news.
        before, self._behind = self._behind, {(one.type, one.vhost, one.name) for one in redundancy.behind}
        behind = [_behind(one) for one in redundancy.behind if (one.type, one.vhost, one.name) in before]
        return [_stalled(*one, self._mirror.own.name) for one in redundancy.stalled] + behind


def _named(type: str, vhost: str, name: str) -> tuple[str, Subject]:
    kind = KINDS[type]
    words = f"{kind.noun.capitalize()} '{name}' in vhost '{vhost}'"
    return words, Subject(kind.owner or "queue", vhost, name)


def _stalled(type: str, vhost: str, name: str, cause: str, node: str) -> Finding:
    words, subject = _named(type, vhost, name)
    summary = f"{words} can neither take messages nor release them: {cause}."
    remedy = "Bring back the nodes that hold it. It goes on by itself."
    return Finding("queue_stalled", CRITICAL, summary, remedy, subject, node)


def _behind(queue: QueueBehind) -> Finding:
    places = (f"{node} (by {counted(lag, 'message')})" if lag else node for node, lag in queue.lags.items())
    words, subject = _named(queue.type, queue.vhost, queue.name)
    summary = (
        f"{words} is behind on {' and '.join(places)}, "
        f"and can survive {_more_failures(queue.failures_survivable)}."
    )
    remedy = (
        "Catching up is paused; 'leveretctl sync_queue' resumes it."
        if queue.paused
        else "It catches up by itself. If it does not, look at that node's disk and at the network."
    )
    return Finding(
        "replica_behind", WARNING, summary, remedy, subject, queue.leader, -queue.failures_survivable
    )
