"""Which limits of the configuration span a cluster, and which are each node's."""

import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker

from tests.support.operations import perform

CONFIG = """
connection_max = 1
cluster_queue_limit = 2
default_limits.vhosts.1.pattern = ^shop$
default_limits.vhosts.1.max_queues = 9
cluster_tags.site = Deal
prevent_startup_if_node_was_reset = true
"""


def test_queues_are_counted_over_the_cluster_and_connections_on_each_node(make_cluster):
    first, second = make_cluster(2, ram=1, workers=1, config=CONFIG)
    here, there = first.channel(), second.channel()
    with pytest.raises(AMQPConnectionError, match="node connection limit"):
        second.connect()
    here.queue_declare("stored", durable=True)
    here.queue_declare("unstored", exclusive=True)
    with pytest.raises(ChannelClosedByBroker, match=r"queue limit in cluster \(2\)"):
        there.queue_declare("more", durable=True)
    perform(second, "put_vhost", name="shop")
    assert '"max-queues":9' in first.ctl("list_vhost_limits", "-p", "shop").replace(" ", "")
