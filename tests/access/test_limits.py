import pytest
from pika.exceptions import (
    AMQPError,
    ChannelClosedByBroker,
    ConnectionClosedByBroker,
    ProbableAccessDeniedError,
)

from tests.support.operations import perform


def limit_user(tenant, limits):
    perform(tenant.node, "set_user_limits", name=tenant.name, limits=limits)


def limit_vhost(tenant, limits):
    tenant.do("set_vhost_limits", limits=limits)


@pytest.mark.parametrize("limit", [limit_user, limit_vhost])
def test_connections_are_counted_over_all_workers(tenant, limit):
    limit(tenant, {"max-connections": 4})
    connections = [tenant.connect() for _ in range(4)]
    with pytest.raises(ProbableAccessDeniedError, match=r"connection limit \(4\) is reached"):
        tenant.connect()
    connections[0].close()
    assert tenant.connect().is_open
    limit(tenant, {"max-connections": -1})
    assert tenant.connect().is_open


@pytest.mark.parametrize("limit", [limit_user, limit_vhost])
def test_a_limit_of_zero_keeps_everyone_out(tenant, limit):
    limit(tenant, {"max-connections": 0})
    with pytest.raises(AMQPError, match="limit"):
        tenant.connect()


def test_a_users_channels_are_counted_over_all_connections(tenant):
    limit_user(tenant, {"max-channels": 3})
    channels = [tenant.channel() for _ in range(3)]
    with pytest.raises(ConnectionClosedByBroker, match=r"530.*limit of \(3\)"):
        tenant.channel()
    channels[0].close()
    assert tenant.channel().is_open


def test_a_full_vhost_takes_no_new_queue(tenant):
    limit_vhost(tenant, {"max-queues": 2})
    channel = tenant.channel()
    for name in ("a", "b", "a"):
        channel.queue_declare(name)
    with pytest.raises(ChannelClosedByBroker, match=r"406.*queue limit"):
        channel.queue_declare("", exclusive=True)
    channel = tenant.channel()
    channel.queue_delete("a")
    channel.queue_declare("c")
