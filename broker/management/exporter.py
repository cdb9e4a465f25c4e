"""The Prometheus port. As in RabbitMQ, it has no login by default."""

import itertools
from collections.abc import Iterable

import msgspec
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from broker.config.settings import Prometheus
from broker.definitions import patterns
from broker.management import metrics
from broker.management.answering import Refusal, answer
from broker.management.api import guard
from broker.management.api.call import MONITORING, Backend
from broker.management.metrics.heads import StoredHeads
from broker.management.metrics.scrape import Scrape
from broker.management.mirror import Mirror
from broker.management.monitor import Monitor
from broker.reports import UsageReport


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Exporter:
    def __init__(self, settings: Prometheus, backend: Backend) -> None:
        perform, monitor, self._backend = backend.perform, backend.monitor, backend
        self._settings, self._perform, self._monitor = settings, perform, monitor
        self._heads = StoredHeads(monitor)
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
        if self._settings.authentication_enabled:
            user = await guard.authenticate(self._backend, request)
            if not user.has(MONITORING):
                raise Refusal(401, f"this needs the tag '{MONITORING}', which user '{user.name}' lacks")
        if endpoints[path] == "detailed":
            families = set(request.query_params.getlist("family"))
            scrape = await self._scrape(families, request.query_params)
            found = metrics.detailed(scrape, families)
        else:
            per_object = endpoints[path] == "per-object"
            scrape = await self._scrape(set(metrics.FAMILIES if per_object else ()), QueryParams())
            found = metrics.everything(scrape, per_object=per_object)
        # In OpenMetrics a counter's family loses "_total", and then clashes with RabbitMQ's gauges.
        encode, content_type = choose_encoder("text/plain")
        identity = metrics.node.identity(scrape.mirror.own, endpoints[path])
        return Response(encode(_Collected(itertools.chain(identity, found))), media_type=content_type)

    async def _scrape(self, itemised: set[str], query: QueryParams) -> Scrape:
        """`itemised` are the families that are shown object by object."""
        mirror, cluster = await self._of_this_node(), self._monitor.mirror
        vhosts, names = frozenset(query.getlist("vhost")), set(query.getlist("queue"))
        queues = [
            queue
            for (vhost, name), queue in mirror.queues.items()
            if (not vhosts or vhost in vhosts) and (not names or name in names)
        ]
        if (left_out := self._settings.filter_aggregated_queue_metrics_pattern) and not itemised:
            queues = [queue for queue in queues if not patterns.matches(left_out, queue.sample.name)]
        unreachable_count = len(set(cluster.own.members) - cluster.nodes.keys())
        logins = self._backend.attempts.http
        scrape = Scrape(mirror, queues, self._monitor.findings, unreachable_count, logins, vhosts)
        if itemised & metrics.NEED_USAGE:
            scrape.usage = msgspec.convert(await self._perform("sample_usage"), list[UsageReport])
        if itemised & metrics.NEED_EXCHANGES:
            scrape.exchanges = list(map(tuple, await self._perform("sample_exchanges")))
        if "queue_metrics" in itemised:
            scrape.stored_head_timestamps = await self._heads.timestamps(queues)
        return scrape
