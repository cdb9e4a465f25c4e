"""What a client may rely on once its close is answered."""

import pytest
from pamqp.commands import Channel, Confirm, Connection

from tests.support import wire
from tests.support.placement import queue_elsewhere
from tests.support.traffic import depth


@pytest.mark.parametrize("confirms", [False, True])
@pytest.mark.parametrize(("kind", "channel"), [(Channel, 1), (Connection, 0)])
def test_close_ok_waits_until_the_queues_worker_has_the_publishes(make_node, kind, channel, confirms):
    node = make_node(workers=2, config="connection_handoff = false").start()
    client = node.wire()
    queue, owner = queue_elsewhere(node, client)
    if confirms:
        client.call(Confirm.Select())

    with node.frozen(owner):
        client.send(wire.publish("", queue), wire.method(kind.Close(200, "bye", 0, 0), channel))
        assert client.is_quiet()
    client.until(kind.CloseOk.name)

    assert depth(node, queue) == 1
