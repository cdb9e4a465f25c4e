"""What the store's count of lost entries means in messages."""

from broker.amqp import tables
from broker.calls.loss_report import name_losses
from broker.definitions.records import Queue
from broker.ipc.store_protocol import LAST_LANE, log_id
from broker.store.losses import Losses
from tests.support import wire


def test_a_lost_mark_is_no_message_but_one_of_the_highest_priority_is():
    every_priority = wire.table((b"x-max-priority", b"B\xff"))[4:]
    assert tables.decode(every_priority)["x-max-priority"].value == LAST_LANE
    queues = [
        Queue("/", "plain", 1),
        Queue("/", "only marked", 2),
        Queue("/", "ranked", 3, arguments=every_priority),
    ]
    losses = Losses()
    for queue in queues:
        losses.add(log_id(queue.id, LAST_LANE), 1)
    losses.add(log_id(1, 0), 200)

    report = name_losses(losses, {queue.id: queue for queue in queues}, lambda _: False)

    assert [(loss.name, loss.messages) for loss in report.queues] == [("plain", 200), ("ranked", 1)]
    assert report.total == "201 messages of 2 queues"
