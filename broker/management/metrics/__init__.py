"""Prometheus metrics, under RabbitMQ's names and labels where it has them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

from prometheus_client.metrics_core import Metric

from broker.management.metrics import clients, node, queues
from broker.management.metrics.scrape import Scrape, Series

# By the names that /metrics/detailed knows them under.
FAMILIES: Final[dict[str, Callable[[Scrape], Iterable[Series]]]] = {
    "connection_churn_metrics": node.churn,
    "node_coarse_metrics": node.use,
    "node_metrics": node.limits,
    "node_persister_metrics": node.persister,
    "auth_attempt_metrics": node.logins,
    "queue_coarse_metrics": queues.lengths,
    "queue_consumer_count": queues.consumers,
    "queue_metrics": queues.details,
    "queue_delivery_metrics": queues.deliveries,
    "queue_exchange_metrics": clients.by_queue_and_exchange,
    "exchange_metrics": clients.by_exchange,
    "channel_metrics": clients.by_channel,
    "channel_exchange_metrics": clients.by_channel_and_exchange,
    "channel_queue_metrics": clients.by_channel_and_queue,
    "channel_queue_exchange_metrics": clients.by_channel_queue_and_exchange,
    "connection_coarse_metrics": clients.connection_bytes,
    "connection_metrics": clients.connection_packets,
}
# The same on every node, and only in /metrics/detailed.
CLUSTER_FAMILIES: Final[dict[str, Callable[[Scrape], Iterable[Series]]]] = {
    "vhost_status": node.vhost_status,
    "exchange_names": node.exchange_names,
    "exchange_bindings": node.exchange_bindings,
}
NEED_USAGE: Final = {name for name in FAMILIES if "exchange" in name} | {"channel_queue_metrics"}
NEED_EXCHANGES: Final = {"exchange_names", "exchange_bindings"}


def _series(scrape: Scrape, families: Iterable[Callable[[Scrape], Iterable[Series]]]) -> Iterable[Series]:
    """Some are in several families, and Prometheus refuses a name that comes twice."""
    return {series.name: series for family in families for series in family(scrape)}.values()


def everything(scrape: Scrape, *, per_object: bool) -> Iterator[Metric]:
    for series in _series(scrape, FAMILIES.values()):
        if per_object:
            yield series.each("rabbitmq_")
        elif series.total:
            yield series.summed("rabbitmq_")
    yield from (series.each("rabbitmq_") for series in node.overall(scrape))
    yield node.message_sizes(scrape)
    yield from node.of_leveret(scrape)
    waiting = queues.waiting_letters(scrape)
    yield waiting.each("leveret_") if per_object else waiting.summed("leveret_")


def detailed(scrape: Scrape, families: set[str]) -> Iterator[Metric]:
    """A family that we lack is left out, so that a scrape made for RabbitMQ still gets the rest."""
    for known, prefix in ((FAMILIES, "rabbitmq_detailed_"), (CLUSTER_FAMILIES, "rabbitmq_cluster_")):
        for series in _series(scrape, (family for name, family in known.items() if name in families)):
            yield series.each(prefix)
