"""AMQPStorm's management client does its work."""

import pytest
from amqpstorm.management import ApiError, ManagementApi


@pytest.fixture
def storm(api):
    with ManagementApi(api.root, "guest", "guest", timeout=30) as client:
        client.http_client.session.trust_env = False
        yield client


def test_it_declares_binds_publishes_and_gets(storm, vhost):
    where = {"virtual_host": vhost}
    storm.exchange.declare("x", "topic", **where)
    storm.queue.declare("q", **where)
    storm.exchange.bind("x", "amq.topic", "a.b", **where)
    storm.queue.bind("q", "x", "a.*", **where)
    assert storm.basic.publish("hello", "a.b", "amq.topic", properties={"app_id": "t"}, **where) == {
        "routed": True
    }
    assert [row["messages"] for row in storm.queue.list(page_size=1, **where)] == [1]
    (message,) = storm.basic.get("q", **where)
    assert (message.body, message.app_id) == ("hello", "t")
    storm.queue.unbind("q", "x", "a.*", **where)
    storm.exchange.unbind("x", "amq.topic", "a.b", **where)
    assert storm.exchange.bindings("x", **where) == []
    storm.queue.purge("q", **where)
    storm.queue.delete("q", **where)
    with pytest.raises(ApiError, match="NOT-FOUND"):
        storm.queue.declare("q", passive=True, **where)


def test_it_manages_users_and_connections(storm, api, vhost):
    storm.user.create(vhost, "secret", "monitoring")
    storm.user.set_permission(vhost, vhost, read_regex="^r")
    assert storm.user.get_permission(vhost, vhost)["read"] == "^r"
    api.node.connect(vhost, "secret", vhost).channel()
    (connection,) = [one for one in storm.connection.list() if one["user"] == vhost]
    assert storm.channel.get(connection["name"] + " (1)")["vhost"] == vhost
    storm.connection.close(connection["name"])
    storm.user.delete([vhost])
    assert [row["user"] for row in storm.virtual_host.get_permissions(vhost)] == ["guest"]


def test_it_asks_about_the_node(storm, api):
    assert storm.aliveness_test() == storm.healthchecks.get(api.node.name) == {"status": "ok"}
    assert storm.node(storm.overview()["node"])["running"]
    assert (storm.cluster_name()["name"], storm.whoami()["name"]) == (api.node.name, "guest")
