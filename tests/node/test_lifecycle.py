"""Starting, stopping, and refusing to start."""

import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S, eventually

NOBODY = 65534
# The checkout and the interpreter may lie where only root can read, so the imports come first.
SERVE_AS_NOBODY = f"""
import importlib, os, pkgutil, encodings.idna, broker
for module in pkgutil.walk_packages(broker.__path__, "broker."):
    importlib.import_module(module.name)
if os.getuid() == 0:
    os.setgroups([])
    os.setgid({NOBODY})
    os.setuid({NOBODY})
    import ctypes
    ctypes.CDLL(None).prctl(4, 1)  # Dumpable, as a process is that was started by this user.
broker.cli.server.main([])
"""


def refusal(node):
    assert node.launch().process.wait(PATIENCE_S) == 1
    (line,) = node.output.splitlines()
    return line


def test_it_runs_with_no_configuration_and_without_root(make_node):
    node = make_node()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home).chmod(0o777)
        kept = ("RABBITMQ_NODENAME", "RABBITMQ_NODE_PORT", "RABBITMQ_NODE_IP_ADDRESS")
        node.env = {name: node.env[name] for name in kept} | {"HOME": home, "SYS_PREFIX": home}
        node.env["LEVERET_RUN_DIR"] = f"{home}/run"
        node.command = [sys.executable, "-c", SERVE_AS_NOBODY]
        node.start()
        assert psutil.Process(node.process.pid).uids().effective != 0
        assert f"127.0.0.1:{node.port}" in node.output
        assert f"{home}/.local/share/leveret/{node.name}" in node.output
        queue = declare(node)
        fill(node, queue, [1])
        assert numbers_of(drain(node, queue)) == [1]
        node.stop()


def test_two_nodes_share_a_host_and_nothing_else(make_node):
    one, other = make_node(workers=1).start(), make_node(workers=2).start()
    fill(one, declare(one, "q"), [1])
    assert depth(other, declare(other, "q")) == 0
    assert {"worker 0", "worker 1", "acceptor 0", "msg_store_persistent"} <= other.children().keys()

    other.ctl("stop")

    assert other.process.wait(PATIENCE_S) == 0
    assert numbers_of(drain(one, "q")) == [1]


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["SIGTERM", "SIGTERM to the group", "Ctrl-C"],
)
def test_a_signal_stops_it_cleanly_and_tells_clients(make_node, send, number):
    node = make_node(workers=2).start()
    fill(node, declare(node, "q"), [1])
    client, children = node.wire(), psutil.Process(node.process.pid).children()

    send(node.process.pid, number)

    assert client.expect("Connection.Close").reply_code == 320
    assert node.process.wait(PATIENCE_S) == 0
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in node.output
    assert "[error]" not in node.log
    assert [(one.number, one.redelivered) for one in drain(node.start(), "q")] == [(1, False)]


@pytest.mark.parametrize("shell", [[], ["/bin/sh", "-c", 'trap "" INT; exec "$0"']], ids=["plain", "ignored"])
def test_ctrl_c_during_the_start_stops_it_cleanly(make_node, shell):
    node = make_node()
    node.command[:0] = shell
    node.launch()
    # Importing trio runs ldconfig, so a child alone does not show that the start has begun.
    eventually(lambda: node.data_dir.exists() and psutil.Process(node.process.pid).children())
    os.killpg(node.process.pid, signal.SIGINT)
    assert node.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in node.output


def test_a_port_in_use_gets_one_line(make_node):
    node = make_node()
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"port {node.port}: Address already in use" in refusal(node)


def test_a_locked_data_directory_gets_one_line_and_its_node_carries_on(make_node):
    first = make_node(workers=1).start()
    second = make_node(env={"RABBITMQ_MNESIA_DIR": str(first.data_dir)})
    assert f"in use by another node (process {first.process.pid})" in refusal(second)
    fill(first, declare(first), [1])


def test_rabbitmqs_data_is_refused_untouched(make_node):
    node = make_node()
    (node.data_dir / "msg_stores").mkdir(parents=True)
    assert "holds RabbitMQ's data" in refusal(node)
    assert [path.name for path in node.data_dir.iterdir()] == ["msg_stores"]


def test_a_data_directory_that_cannot_be_made_gets_one_line(make_node):
    node = make_node()
    node.data_dir.parent.write_text("a file")
    assert f"cannot use the data directory {node.data_dir}" in refusal(node)


def test_clients_beyond_the_limit_on_open_files_are_refused_and_the_rest_served(make_node):
    node = make_node(workers=1)
    node.command = ["sh", "-c", 'ulimit -n 420 && exec "$0"', *node.command]
    queue, clients = declare(node.start()), []
    with pytest.raises((EOFError, ConnectionError)):
        for _ in range(420):
            clients.append(node.wire())
    assert "the limit on open files" in node.log

    for client in clients[:5]:
        client.goodbye()
    eventually(lambda: len(node.children()["worker 0"].net_connections("tcp")) <= len(clients) - 5)
    fill(node, queue, [1])
