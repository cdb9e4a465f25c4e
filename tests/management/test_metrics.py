"""Prometheus metrics, and the history behind rates."""

from prometheus_client.parser import text_string_to_metric_families

from broker.management import series
from tests.support.waiting import eventually

DASHBOARD = """
identity_info build_info queue_messages_ready queue_messages_unacked queues channels connections
global_publishers global_consumers erlang_uptime_seconds message_size_bytes_bucket queues_declared_total
queues_created_total queues_deleted_total channels_opened_total channels_closed_total connections_opened_total
connections_closed_total process_resident_memory_bytes resident_memory_limit_bytes disk_space_available_bytes
disk_space_available_limit_bytes process_open_fds process_max_fds"""
GLOBAL = """received received_confirm routed confirmed unroutable_dropped unroutable_returned delivered
delivered_consume_auto_ack delivered_consume_manual_ack delivered_get_auto_ack delivered_get_manual_ack
get_empty redelivered acknowledged"""
OWN = "store_sync_seconds_sum store_batch_entries_sum ring_fill_ratio process_cpu_seconds_total findings"


def samples(api, path=""):
    return [
        sample for family in text_string_to_metric_families(api.metrics(path)) for sample in family.samples
    ]


def totals(api):
    found = {}
    for sample in samples(api):
        found[sample.name] = found.get(sample.name, 0) + sample.value
    return found


def test_all_that_the_overview_dashboard_reads_is_there(api):
    names = {f"rabbitmq_{name}" for name in DASHBOARD.split()} | {f"leveret_{name}" for name in OWN.split()}
    names |= {f"rabbitmq_global_messages_{name}_total" for name in GLOBAL.split()}
    assert names - totals(api).keys() == set()
    identity = samples(api)[0].labels
    assert (identity["rabbitmq_node"], identity["rabbitmq_endpoint"]) == (api.node.name, "aggregated")


def test_each_queue_is_labelled_with_its_own_name(api, vhost, channel):
    name = 'a "b" \\ ü'
    channel.queue_declare(name)
    channel.basic_publish("", name, b"m")
    for path, prefix in (
        ("/per-object", ""),
        (f"/detailed?family=queue_coarse_metrics&vhost={vhost}", "detailed_"),
    ):
        own = {
            one.name: one.value for one in samples(api, path) if one.labels == {"vhost": vhost, "queue": name}
        }
        assert own[f"rabbitmq_{prefix}queue_messages_ready"] == 1


def test_counters_outlive_their_queue_channel_and_worker(own_api):
    api = own_api(workers=1)
    channel = api.node.channel()
    for name in ("deleted", "kept"):
        channel.queue_declare(name)
        channel.basic_publish("", name, b"m" * 500)
        channel.basic_get(name, auto_ack=True)
    channel.basic_publish("", "nowhere", b"m" * 500)
    expected = {"received": 3, "confirmed": 3, "routed": 2, "delivered": 2, "unroutable_dropped": 1}

    def counted():
        now = totals(api)
        return {name: now[f"rabbitmq_global_messages_{name}_total"] for name in expected}

    assert counted() == expected
    channel.queue_delete("deleted")
    channel.close()
    assert counted() == expected
    buckets = {one.labels["le"]: one.value for one in samples(api) if one.name.endswith("bytes_bucket")}
    assert (buckets["100"], buckets["1000"]) == (0, 3)
    assert totals(api)["rabbitmq_message_size_bytes_sum"] == 1500
    api.node.children()["worker 0"].kill()
    eventually(lambda: totals(api)["rabbitmq_connections"] == 0)
    assert counted() == expected
    assert (totals(api)["rabbitmq_queues_created_total"], totals(api)["rabbitmq_queues_deleted_total"]) == (
        2,
        1,
    )


def test_history_is_bounded_however_many_objects_are_busy(monkeypatch):
    monkeypatch.setattr(series, "POINTS_BUDGET", 1000)
    history = series.History()
    for tick in range(200):
        history.advance(tick * 5000)
        for key in range(100):
            history.record(key, (10 * tick,))
    assert sum(map(history.depth, range(100))) <= 1000 + 100 * series.SHORT_DEPTH
    assert history.rates(7) == [2.0]


def test_an_idle_object_keeps_its_value_and_has_no_rate():
    history = series.History()
    for tick in range(10):
        history.advance(tick * 5000)
        if tick == 3:
            history.record("key", (4,))
    assert [history.at("key", ago)[0] for ago in range(history.depth("key"))] == [4] * 7 + [0]
    assert history.rates("key") is None
