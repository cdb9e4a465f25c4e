"""A change of topology is in force on every worker once it is answered, though none was asked."""

import pytest
from pamqp.commands import Basic, Confirm, Exchange, Queue

from tests.support import wire
from tests.support.placement import worker_of
from tests.support.waiting import eventually

CONFIG = "connection_handoff = false"


@pytest.fixture
def node(make_node):
    return make_node(workers=2, config=CONFIG).start()


def client_on(node, worker):
    client = eventually(lambda: worker_of(node, one := node.wire()) == worker and one)
    client.call(Confirm.Select())
    return client


@pytest.fixture
def admin(node):
    """On worker 0, as is the first queue."""
    client = client_on(node, "worker 0")
    client.call(Exchange.Declare(exchange="x", exchange_type="direct"))
    return client


def publish(client, key):
    client.send(wire.publish("x", key, b"body", mandatory=True))


def was_routed(client):
    if client.expect("Basic.Ack", "Basic.Return").name == "Basic.Ack":
        return True
    client.expect("Basic.Ack")
    return False


def is_routed(client, key):
    publish(client, key)
    return was_routed(client)


def declare_and_bind(client, name):
    client.call(Queue.Declare(queue=name, durable=True))
    client.call(Queue.Bind(queue=name, exchange="x", routing_key=name))


def test_a_worker_that_slept_through_changes_has_them_before_it_routes(node, admin):
    other = client_on(node, "worker 1")
    declare_and_bind(admin, "first")
    assert is_routed(other, "first")

    with node.frozen("worker 1"):
        declare_and_bind(admin, "second")  # The frozen worker's own.
        admin.call(Queue.Unbind(queue="first", exchange="x", routing_key="first"))
        publish(other, "first")
        publish(other, "second")

    assert other.expect("Basic.Return").routing_key == "first"
    assert eventually(lambda: admin.call(Queue.Declare(queue="second", passive=True)).message_count) == 1


def test_a_message_reaches_a_new_queue_whose_owner_has_not_heard_of_it(node, admin):
    declare_and_bind(admin, "first")
    with node.frozen("worker 1"):
        declare_and_bind(admin, "second")
        publish(admin, "second")

    assert was_routed(admin)
    assert admin.call(Basic.Get(queue="second")).body == b"body"


def test_each_answer_holds_for_another_workers_client_while_the_feed_wraps_many_times(node, admin):
    other = client_on(node, "worker 1")
    admin.call(Queue.Declare(queue="q", exclusive=True))
    for number in range(100):
        binding = {
            "queue": "q",
            "exchange": "x",
            "routing_key": "key",
            "arguments": {"pad": "p" * 97 * number},
        }
        admin.call(Queue.Bind(**binding))
        assert is_routed(other, "key")
        admin.call(Queue.Unbind(**binding))
        assert not is_routed(other, "key")


@pytest.mark.parametrize(("size", "fitting"), [(30_000, 2), (100_000, 0)])
def test_a_change_that_does_not_fit_the_feed_waits_for_every_worker(node, admin, size, fitting):
    other = client_on(node, "worker 1")
    admin.call(Queue.Declare(queue="q", exclusive=True))
    binds = [Queue.Bind(0, "q", "x", str(key), arguments={"pad": "p" * size}) for key in range(fitting + 1)]
    with node.frozen("worker 1"):
        for bind in binds[:-1]:
            admin.call(bind)
        admin.send(binds[-1])
        assert admin.is_quiet()

    admin.expect("Queue.BindOk")
    assert all(is_routed(other, bind.routing_key) for bind in binds)


def test_a_restarted_worker_takes_each_change_once(node, admin):
    declare_and_bind(admin, "first")
    node.children()["worker 1"].suspend()
    declare_and_bind(admin, "second")
    node.kill_children("worker 1")
    other = client_on(node, "worker 1")
    assert is_routed(other, "second")

    declare_and_bind(admin, "third")

    assert is_routed(other, "third")
    assert other.call(Queue.Declare(queue="second", passive=True)).message_count == 1


def test_a_queue_expires_though_nothing_else_wakes_its_owner(make_node):
    node = make_node(workers=2, config=f"{CONFIG}\nlog.file.level = debug").start()
    admin = client_on(node, "worker 0")
    admin.call(Queue.Declare(queue="first", durable=True))
    admin.call(Queue.Declare(queue="second", durable=True, arguments={"x-expires": 50}))

    eventually(lambda: "'second' in vhost '/' was not used" in node.log)
