"""The link port outlives the application, and so do the links to it."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trustme
from pamqp.commands import Queue

from broker.cluster.calls import dial
from broker.cluster.errors import ClusterError
from broker.cluster.link_port import LinkPort
from broker.cluster.supervisor_links import Reaches
from tests.support.operations import perform


async def test_a_call_under_way_is_refused_when_its_server_stops(nursery):
    authority, theirs, ours = (
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.create_default_context(),
    )
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    ours.check_hostname = False

    async def server_context():
        return theirs

    async def stop_and_wait(_):
        link_port.stop_serving(Reaches)
        await trio.sleep_forever()

    link_port = LinkPort(server_context)
    link_port.serve(Reaches, stop_and_wait)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    await nursery.start(link_port.run, "127.0.0.1", port)

    async with dial("127.0.0.1", port, ours) as caller:
        with trio.fail_after(30), pytest.raises(ClusterError, match="application has stopped"):
            await caller.ask(Reaches("a node"))


@pytest.mark.long
def test_declares_go_on_while_another_node_restarts_its_application(make_cluster):
    first, second = make_cluster(2, ram=1, workers=1)
    leave, client = threading.Event(), first.wire()

    def declare():
        count = 0
        while not leave.is_set():
            client.call(Queue.Declare(queue="passing", durable=True))
            client.call(Queue.Delete(queue="passing"))
            count += 1
        return count

    with ThreadPoolExecutor(1) as thread:
        declaring = thread.submit(declare)
        try:
            for _ in range(15):
                perform(second, "stop_app")
                perform(second, "start_app")
        finally:
            leave.set()
        assert declaring.result() > 0
