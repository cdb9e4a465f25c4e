"""Runs every check after each sample, and puts the worst first."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Final

from broker.management.findings import certificates, clients, nodes
from broker.management.findings.consumers import ConsumerWatch
from broker.management.findings.finding import CRITICAL, Finding
from broker.management.findings.letters import LetterWatch
from broker.management.findings.losses import LossWatch
from broker.management.findings.queues import OF_A_KIND_MAX, Origin, QueueWatch
from broker.management.findings.replicas import ReplicaWatch
from broker.management.mirror import Mirror, Name
from broker.management.series import History

KINDS: Final = (
    *("second_cluster", "no_majority", "node_down", "queue_stalled", "disk_failing"),
    *("store_incomplete", "messages_lost"),
    *("unknown_queues", "unresponsive", "alarm", "certificate_expiry", "tls_files", "replica_behind"),
    *("stuck_consumer", "unroutable", "redelivery_loop"),
    *("letters_waiting", "dead_letters", "no_consumer", "falling_behind"),
    *("publishes_refused", "flow", "connection_churn"),
)


class Examiner:
    def __init__(
        self, mirror: Mirror, history: History, find_origin: Callable[[Name], Awaitable[Origin | None]]
    ) -> None:
        self._mirror, self._history = mirror, history
        self._queues = QueueWatch(mirror, history, find_origin)
        self._consumers = ConsumerWatch(mirror, history)
        self._flow = clients.FlowWatch(mirror, history)
        self._silence = nodes.SilenceWatch(mirror, history)
        self._replicas = ReplicaWatch(mirror)
        self._letters = LetterWatch(mirror, history)
        self._losses = LossWatch(mirror)
        self._since_ms: dict[str, int] = {}

    async def examine(self, changed_queues: set[Name]) -> list[Finding]:
        mirror, history = self._mirror, self._history
        found = [
            *self._consumers.examine(),
            *self._flow.examine(),
            *clients.unroutable(mirror, history),
            *clients.refused(mirror, history),
            *self._silence.examine(),
            *self._replicas.examine(),
            *self._letters.examine(changed_queues),
            *self._losses.examine(),
            *certificates.examine(((one.name, one.tls) for one in mirror.nodes.values()), history.time_ms(0)),
            *nodes.examine(mirror, history),
        ]
        # That a queue grows is no news beside the reason why.
        stuck = {one.object for one in found if one.kind == "stuck_consumer"}
        of_queues = await self._queues.examine(changed_queues)
        stuck |= {one.object for one in of_queues if one.kind == "redelivery_loop"}
        found += [one for one in of_queues if one.kind != "falling_behind" or one.object not in stuck]
        found.sort(key=lambda one: (one.severity != CRITICAL, KINDS.index(one.kind), -one.weight))
        kept, counts = [], Counter[tuple[str, str | None]]()
        for one in found:
            counts[one.kind, one.object.vhost] += 1
            if counts[one.kind, one.object.vhost] <= OF_A_KIND_MAX:
                one.id = f"{one.kind}:{one.object.vhost or ''}:{one.object.name}"
                one.since = self._since_ms.get(one.id, history.time_ms(0))
                kept.append(one)
        self._since_ms = {one.id: one.since for one in kept}
        return kept
