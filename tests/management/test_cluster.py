"""The API and the findings cover a cluster, and each node's metrics cover that node."""

import pytest

from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401
from tests.support.waiting import eventually


@pytest.mark.long
def test_one_node_shows_and_serves_what_is_on_another(make_cluster, client_of):  # noqa: F811
    plugins, config = "rabbitmq_management,rabbitmq_prometheus", "collect_statistics_interval = 200"
    first, second = make_cluster(2, ram=1, workers=1, plugins=plugins, config=config)
    api, other, channel = client_of(first), client_of(second), second.channel()
    channel.queue_declare("q", durable=True, arguments={"x-queue-leader-locator": "client-local"})
    channel.basic_publish("", "q", b"there")
    api.ask("exchanges/%2F/amq.default/publish", routing_key="q", payload="here")
    for client in (api, other):
        assert [(row["node"], row["messages"]) for row in client.read("queues")] == [(second.name, 2)]
        assert [row["node"] for row in client.read("connections")] == [second.name]
        assert client.read("overview")["message_stats"]["publish"] == 2
    assert [one["payload"] for one in api.read("queues/%2F/q/messages")["items"]] == ["there", "here"]
    assert "rabbitmq_queue_messages_ready 0.0" in api.metrics()
    assert "rabbitmq_queue_messages_ready 2.0" in other.metrics()

    def kinds():
        return {one["kind"] for one in api.read("findings")} - {"no_consumer"}

    second.stop()
    eventually(lambda: kinds() == {"node_down", "queue_stalled"})
    assert {row["name"]: row["running"] for row in api.read("nodes")} == {
        first.name: True,
        second.name: False,
    }
    assert [row["name"] for row in api.read("queues", sort="messages")] == ["q"]
    second.start()
    eventually(lambda: not kinds())
