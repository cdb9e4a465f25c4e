"""Programs written for RabbitMQ, as they stand, with publisher, queue and consumer on three workers."""

import functools
import subprocess
import sys
import textwrap

import pytest
import trio

from tests.support.node import Node
from tests.support.traffic import declare
from tests.support.waiting import eventually

# Each connects, says so, and waits for a line before it publishes or consumes.
PROGRAMS = {
    "pika": """
        import pika

        connection = pika.BlockingConnection(pika.URLParameters(url))
        channel = connection.channel()
        channel.queue_declare(name, durable=True)
        pause()
        if role == "publish":
            channel.confirm_delivery()
            for body in bodies:
                channel.basic_publish("", name, body, pika.BasicProperties(delivery_mode=2), mandatory=True)
        else:
            channel.basic_qos(prefetch_count=5)
            for body, (method, _, received) in zip(bodies, channel.consume(name)):
                assert received.decode() == body
                channel.basic_ack(method.delivery_tag)
        pause()
        connection.close()
    """,
    "aio-pika": """
        import asyncio, aio_pika

        async def main():
            async with await aio_pika.connect_robust(url) as connection:
                channel = await connection.channel()
                queue = await channel.declare_queue(name, durable=True)
                pause()
                if role == "publish":
                    for body in bodies:
                        await channel.default_exchange.publish(aio_pika.Message(body.encode()), name)
                else:
                    await channel.set_qos(prefetch_count=5)
                    async with queue.iterator() as messages:
                        for body in bodies:
                            async with (await anext(messages)).process() as message:
                                assert message.body.decode() == body
                pause()

        asyncio.run(main())
    """,
    "kombu": """
        import kombu

        with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
            with connection.SimpleQueue(name) as queue:
                pause()
                for body in bodies:
                    if role == "publish":
                        queue.put({"text": body})
                    else:
                        message = queue.get(timeout=30)
                        assert message.payload == {"text": body}
                        message.ack()
                pause()
    """,
}
PRELUDE = """
import sys
url, name, role = sys.argv[1:]
bodies = [f"{number} " * number ** 3 for number in range(50)]
def pause():
    print(flush=True)
    input()
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("clients"), config="connection_handoff = false")
    yield node.start()
    node.close()
    assert "Traceback" not in node.log


def rows(node, listing, *columns):
    return [row.split("\t") for row in node.ctl(listing, "--silent", *columns).splitlines()]


@pytest.mark.parametrize("library", PROGRAMS)
async def test_a_program_publishes_and_another_consumes(node, library):
    # The programs get the two least loaded workers, so the queue's own is kept busier.
    name = declare(node)
    owner = dict(rows(node, "list_queues", "name", "worker"))[name]
    others = [node.wire() for _ in range(3)]
    for other in others:
        if node.worker_of(other.socket.getsockname()[1]) != f"worker {owner}":
            other.goodbye()
    eventually(lambda: len(rows(node, "list_connections", "worker")) == 1)

    source, programs = PRELUDE + textwrap.dedent(PROGRAMS[library]), []
    async with trio.open_nursery() as nursery:
        for role in ("publish", "consume"):
            command = [sys.executable, "-c", source, node.url, name, role]
            run = functools.partial(trio.run_process, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            programs.append(await nursery.start(run))
            assert await programs[-1].stdout.receive_some() == b"\n"
        for program in programs:
            await program.stdin.send_all(b"\n")
        for program in programs:
            assert await program.stdout.receive_some() == b"\n"
        assert sorted(rows(node, "list_connections", "worker")) == [["0"], ["1"], ["2"]]
        for program in programs:
            await program.stdin.send_all(b"\n")

    assert [name, "0"] in rows(node, "list_queues", "name", "messages")
    for other in others:
        other.socket.close()
    eventually(lambda: not rows(node, "list_connections", "worker"))
