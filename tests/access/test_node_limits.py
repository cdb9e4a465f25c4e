"""Limits and defaults from the configuration. Where it can, a test runs against RabbitMQ too."""

import contextlib
import time

import pika
import pytest
from pamqp.commands import Basic
from pika.exceptions import AMQPConnectionError, ConnectionClosedByBroker

from tests.support.node import Node
from tests.support.rabbitmq import RabbitMQ, slow_start
from tests.support.waiting import eventually
from tests.support.wire import HEADER, Wire

pytestmark = slow_start

CONFIG = """
connection_max = 3
channel_max_per_node = 5
consumer_max_per_channel = 2
message_interceptors.incoming.set_header_timestamp.overwrite = false
message_interceptors.incoming.set_header_routing_node.overwrite = true
deprecated_features.permit.global_qos = false
"""
ADVANCED = "[{rabbit, [{default_consumer_prefetch, {false, 3}}]}]."


@pytest.fixture(scope="module", params=[Node, RabbitMQ])
def running(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    (directory / "advanced.config").write_text(ADVANCED)
    env = {"RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "advanced.config")}
    with contextlib.closing(request.param(directory, config=CONFIG, env=env)) as broker:
        yield broker.start()


@pytest.fixture
def broker(running):
    yield running
    running.hang_up_clients()


def in_the_end(action):
    """RabbitMQ goes on counting for a moment what has been closed."""

    def attempt():
        with contextlib.suppress(AMQPConnectionError):
            return action()

    return eventually(attempt)


def test_connections_are_limited_over_all_workers(broker):
    connections = [in_the_end(broker.connect) for _ in range(3)]
    with pytest.raises(
        AMQPConnectionError, match=r"530.*connection refused: node connection limit \(3\) is reached"
    ):
        broker.connect()
    connections.pop().close()
    assert in_the_end(broker.connect).is_open and all(one.is_open for one in connections)


def test_channels_are_limited_over_all_connections(broker):
    first, second = in_the_end(broker.channel), in_the_end(broker.channel)
    with pytest.raises(ConnectionClosedByBroker, match=r"530.*on node .* maximum allowed limit of \(5\)"):
        for _ in range(50):
            last = second.connection.channel()
    assert last.channel_number == 4 and first.is_open


def test_consumers_on_a_channel_are_limited(broker):
    channel = in_the_end(broker.channel)
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_cancel(channel.basic_consume(queue, print))
    assert len({channel.basic_consume(queue, print) for _ in range(2)}) == 2
    with pytest.raises(
        ConnectionClosedByBroker, match=r"530.*reached maximum \(2\) of consumers per channel"
    ):
        channel.basic_consume(queue, print)


@pytest.mark.parametrize(
    ("qos", "left"), [(None, 10 - 2 * 3), ({"prefetch_count": 1, "global_qos": True}, 10 - 2)]
)
def test_prefetch_has_a_default_and_is_never_global(broker, qos, left):
    channel = in_the_end(broker.channel)
    queue = channel.queue_declare("", exclusive=True).method.queue
    for _ in range(10):
        channel.basic_publish("", queue, b"")
    if qos:
        channel.basic_qos(**qos)
    for _ in range(2):
        channel.basic_consume(queue, lambda *_: None)
    eventually(lambda: channel.queue_declare(queue, passive=True).method.message_count == left)


def test_messages_are_stamped_and_keep_what_is_not_to_be_overwritten(broker):
    channel = in_the_end(broker.channel)
    queue, start_s = channel.queue_declare("", exclusive=True).method.queue, int(time.time())
    own = {"timestamp_in_ms": 5, "x-routed-by": "me", "other": "kept"}
    channel.basic_publish("", queue, b"bare")
    channel.basic_publish("", queue, b"own", pika.BasicProperties(timestamp=7, headers=own))
    (_, bare, body), (_, given, _) = (channel.basic_get(queue, auto_ack=True) for _ in range(2))
    assert body == b"bare" and bare.headers["x-routed-by"] == broker.name
    assert bare.headers["timestamp_in_ms"] // 1000 == bare.timestamp >= start_s - 1
    assert (given.timestamp, given.headers) == (7, own | {"x-routed-by": broker.name})
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("", "nowhere", b"", mandatory=True)


def test_sockets_that_have_not_logged_in_use_up_no_connection(make_node):
    node = make_node(workers=2, config="connection_max = 1").start()
    with Wire(node.port) as one, Wire(node.port) as other:
        one.start()
        other.start()
        assert node.connect().is_open


def test_sockets_beyond_ranchs_limit_wait_their_turn(make_node):
    node = make_node(workers=2, config="ranch_connection_max = 1").start()
    first = node.connect()
    with Wire(node.port) as second:
        second.send(HEADER)
        assert second.is_quiet()
        first.close()
        second.expect("Connection.Start")


def test_a_frame_before_the_login_is_held_to_initial_frame_max(make_node):
    node = make_node(workers=1, config="initial_frame_max = 4096").start()
    assert node.connect(client_properties={"note": "x" * 2000}).is_open
    with pytest.raises(AMQPConnectionError):
        node.connect(client_properties={"note": "x" * 5000})


def test_a_client_that_takes_nothing_is_dropped_after_send_timeout(make_node):
    node = make_node(workers=1, config="tcp_listen_options.send_timeout = 300").start()
    channel, stuck = node.channel(), node.wire(heartbeat=0)
    channel.queue_declare("q")
    stuck.call(Basic.Consume(queue="q"))
    for _ in range(20):
        channel.basic_publish("", "q", bytes(1 << 20))
    eventually(
        lambda: (found := channel.queue_declare("q").method).message_count == 20 and not found.consumer_count
    )
