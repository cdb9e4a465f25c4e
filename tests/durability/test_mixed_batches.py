"""What a failing disk does to messages that need no disk."""

import itertools

from pamqp.commands import Basic

from tests.support import wire
from tests.support.traffic import Publisher, declare
from tests.support.waiting import eventually


def test_a_transient_message_is_not_refused_with_a_persistent_one(make_node, disk):
    node = make_node(workers=1, env=disk.env).start()
    queue, client, numbers = declare(node), node.wire(), itertools.count()
    publisher = Publisher(node, declare(node))
    client.call(Basic.Consume(queue=queue, no_ack=True))

    with disk.fault("EIO"):
        eventually(lambda: publisher.send(itertools.islice(numbers, 100)).wait().nacked)
        client.send(
            wire.publish("", queue, b"stored", wire.PERSISTENT), wire.publish("", queue, b"transient")
        )
        assert [client.expect("Basic.Deliver").body for _ in range(2)] == [b"stored", b"transient"]
