"""The example in configs/haproxy, with only its addresses changed."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.node import claim_port
from tests.support.waiting import eventually
from tests.support.wire import Wire

EXAMPLE = Path(__file__).parents[3] / "configs" / "haproxy"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def port(make_node, tmp_path):
    """HAProxy's, before one running node and two that are down."""
    if not (binary := shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("haproxy is missing: apt-get install haproxy")
    nodes = [make_node(workers=1, config=(EXAMPLE / "rabbitmq.conf").read_text()) for _ in range(3)]
    nodes[1].start()
    port, claim = claim_port()
    # accept-proxy lets a client on loopback stand for one elsewhere.
    text = (EXAMPLE / "haproxy.cfg").read_text().replace("bind :5670", f"bind 127.0.0.1:{port} accept-proxy")
    for example_port, node in enumerate(nodes, 5672):
        text = text.replace(f":{example_port}\n", f":{node.port}\n")
    (tmp_path / "haproxy.cfg").write_text(text)
    with claim, subprocess.Popen([binary, "-db", "-f", tmp_path / "haproxy.cfg"]) as haproxy:
        try:
            eventually(lambda: is_listening(port))
            yield port
        finally:
            haproxy.kill()


def answer_to_guest(port, source):
    with Wire(port) as wire:
        wire.socket.sendall(f"PROXY TCP4 {source} 127.0.0.1 40000 {port}\r\n".encode())
        wire.start()
        return wire.next()


def test_guest_is_let_in_from_this_host_and_refused_from_another(port):
    assert answer_to_guest(port, "127.0.0.1").name == "Connection.Tune"
    refusal = answer_to_guest(port, "203.0.113.9")
    assert (refusal.name, refusal.reply_code) == ("Connection.Close", 403)
