"""A bug in one request fails that request, leaves its traceback in the log, and harms nothing else."""

import contextlib
import os
import socket
from pathlib import Path

import pika
import pytest

from tests.support.node import Node
from tests.support.waiting import eventually

_PATH = [str(Path(__file__).parent / "buggy"), *filter(None, [os.environ.get("PYTHONPATH")])]
BUGGY = {"PYTHONPATH": os.pathsep.join(_PATH)}


@pytest.fixture
def start(tmp_path):
    """Not `make_node`, which fails a test for any traceback."""
    with contextlib.ExitStack() as nodes:
        yield lambda **options: nodes.enter_context(
            contextlib.closing(Node(tmp_path, workers=1, env=BUGGY, **options))
        ).start()


def has_traceback(node, function):
    return f"in {function}" in node.log and "Traceback (most recent call last)" in node.log


@pytest.mark.parametrize("place", ["rule", "planning"])
def test_a_bug_in_one_declare_closes_only_its_connection(start, place):
    node = start()
    bystander = node.channel()
    bystander.queue_declare("mine", exclusive=True)

    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"541.*ZeroDivisionError"):
        node.channel().queue_declare(f"bug-in-{place}")

    eventually(lambda: has_traceback(node, f"buggy_{place}"))
    assert node.log.count("Traceback (most recent call last)") == 1
    bystander.queue_declare("later", durable=True)
    assert sorted(node.ctl("list_queues", "-s", "name").split()) == ["later", "mine"]


def test_a_bug_in_one_operation_fails_only_its_command(start):
    node = start()

    failed = node.run("leveretctl", "add_vhost", "bug-in-rule")

    assert failed.returncode and "ZeroDivisionError" in failed.stderr
    eventually(lambda: has_traceback(node, "buggy_rule"))
    assert node.ctl("list_vhosts", "-s").split() == ["/"]


def test_a_bug_in_an_http_connection_is_logged_and_a_clients_fault_is_not(start):
    node = start(plugins="rabbitmq_management")

    def first_line(request):
        with socket.create_connection(("127.0.0.1", node.port + 10000)) as client:
            client.sendall(request)
            return client.makefile("rb").readline()

    assert b"400" in first_line(b"\x16\x03\x01 is no HTTP\r\n\r\n")
    assert b"200" in first_line(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    assert "Traceback" not in node.log

    first_line(b"GET /bug HTTP/1.1\r\nHost: x\r\n\r\n")

    eventually(lambda: has_traceback(node, "buggy_http"))
    assert b"200" in first_line(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
