"""The Prometheus port. It has no login, as in RabbitMQ."""

import itertools
from collections.abc import Iterable

from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from broker.config.settings import Prometheus
from broker.management import metrics
from broker.management.answering import Refusal, answer
from broker.management.mirror import Mirror
from broker.management.monitor import Monitor, Performer


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Exporter:
    def __init__(self, settings: Prometheus, perform: Performer, monitor: Monitor) -> None:
        self._settings, self._monitor = settings, monitor
        self._own = Monitor(perform, own_only=True)

    async def _of_this_node(self) -> Mirror:
        """Prometheus scrapes every node of a cluster, and sums them itself."""
        mirror = self._monitor.mirror if self._monitor.mirror.nodes else await self._monitor.refresh()
        return await (self._own if len(mirror.own.members) > 1 else self._monitor).refresh()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await answer(scope, receive, send, self._respond, {"x-content-type-options": "nosniff"})

    async def _respond(self, request: Request) -> Response:
        base, path = self._settings.path.rstrip("/"), request.scope["path"].rstrip("/")
        usual = "per-object" if self._settings.return_per_object_metrics else "aggregated"
        endpoints = {base: usual, f"{base}/per-object": "per-object", f"{base}/detailed": "detailed"}
        if path not in endpoints:
            raise Refusal(404, f"the metrics are at {self._settings.path}")
        if request.method not in ("GET", "HEAD"):
            raise Refusal(405, "use GET", {"allow": "GET, HEAD"})
        mirror = await self._of_this_node()
        if endpoints[path] == "detailed":
            families = self._detailed(request, mirror)
        else:
            families = self._all(mirror, per_object=endpoints[path] == "per-object")
        # In OpenMetrics a counter's family loses "_total", and then clashes with RabbitMQ's gauges.
        encode, content_type = choose_encoder("text/plain")
        identity = metrics.identity(mirror.own, endpoints[path])
        return Response(encode(_Collected(itertools.chain(identity, families))), media_type=content_type)

    def _all(self, mirror: Mirror, *, per_object: bool) -> Iterable[Metric]:
        node = mirror.own
        return itertools.chain(
            metrics.of_node(node),
            metrics.of_clients(mirror),
            metrics.of_messages(mirror),
            metrics.of_each_queue(mirror.queues.values(), metrics.QUEUE_METRICS, "rabbitmq_")
            if per_object
            else metrics.of_all_queues(mirror),
            metrics.of_leveret(mirror, node, self._monitor.findings),
        )

    def _detailed(self, request: Request, mirror: Mirror) -> Iterable[Metric]:
        """A family that we lack is left out, so that a scrape made for RabbitMQ still gets the rest."""
        families, vhosts = request.query_params.getlist("family"), request.query_params.getlist("vhost")
        queues = (queue for (vhost, _), queue in mirror.queues.items() if not vhosts or vhost in vhosts)
        known = [family for family in metrics.QUEUE_METRICS if family in families]
        return metrics.of_each_queue(queues, known, "rabbitmq_detailed_")
