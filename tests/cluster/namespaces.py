"""A network of its own for each node, joined by a router that can drop packets and runs HAProxy.

The test's thread enters the router's namespace, so nothing here touches the machine's own network.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import eventually
from tests.support.wire import Wire

EXAMPLE = Path(__file__).parents[2] / "configs" / "haproxy"
BALANCED_PORT = 5670
CLONE_NEWNET = 0x40000000
LINKS, ETCD = (20000,), (21000, 22000)  # Ports, from a node's AMQP port.


def require_namespaces():
    missing = [name for name in ("ip", "nft", "haproxy", "unshare") if not shutil.which(name)]
    if os.geteuid() or missing or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("partitions need root, network namespaces, and iproute2, nftables and haproxy")


def _ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Balancer:
    """Stands in for a node, to a client that only knows HAProxy's address."""

    def wire(self, **options):
        wire = Wire(BALANCED_PORT)
        try:
            return wire.open(**options)
        except BaseException:
            wire.socket.close()
            raise


class Network(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory, self._name = directory, f"leveret-test-{secrets.token_hex(3)}"
        self._addresses = {}

    def open(self):
        self._add_namespace(self._name)
        home = self.enter_context(Path("/proc/thread-self/ns/net").open())  # noqa: SIM115
        with open(f"/run/netns/{self._name}") as router:
            _enter(router)
        self.callback(_enter, home)
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self._nft("add table ip faults", "add chain ip faults cuts { type filter hook forward priority 0; }")
        return self

    def _add_namespace(self, name):
        _ip("netns add", name)
        self.callback(_ip, "netns delete", name)
        _ip("-n", name, "link set lo up")

    def _nft(self, *commands):
        command = ["ip", "netns", "exec", self._name, "nft", "-f", "-"]
        subprocess.run(command, input="\n".join(commands) + "\n", text=True, check=True)

    def attach(self, node):
        """Before it first starts."""
        number = len(self._addresses) + 1
        name, near, far = f"{self._name}-{number}", f"10.77.{number}.1", f"10.77.{number}.2"
        self._add_namespace(name)
        _ip("-n", self._name, f"link add node{number} type veth peer name wire netns", name)
        for namespace, device, address in ((self._name, f"node{number}", near), (name, "wire", far)):
            _ip("-n", namespace, f"address add {address}/24 dev", device)
            _ip("-n", namespace, "link set", device, "up")
        _ip("-n", name, "route add 10.77.0.0/16 via", near)
        self._addresses[node] = far
        node.name = node.name.replace("localhost", far)
        node.data_dir = node.data_dir.with_name(node.name)
        node.env |= {"RABBITMQ_NODENAME": node.name, "RABBITMQ_NODE_IP_ADDRESS": far}
        settings = node.config_file.read_text().replace("127.0.0.1", far)
        node.config_file.write_text(settings + (EXAMPLE / "rabbitmq.conf").read_text())
        node.command = ["ip", "netns", "exec", name, *node.command]
        return node

    def start_haproxy(self):
        """The example for three nodes, and for each node a port on loopback that leads only to it."""
        text = (EXAMPLE / "haproxy.cfg").read_text().replace("bind :", "bind 127.0.0.1:")
        for example_port, (node, address) in enumerate(self._addresses.items(), 5672):
            text = text.replace(f"127.0.0.1:{example_port}\n", f"{address}:{node.port}\n")
            text += f"\nlisten only{node.port}\n    bind 127.0.0.1:{node.port}\n    retries 0\n"
            text += f"    server node {address}:{node.port} send-proxy-v2\n"
        (config := self._directory / "haproxy.cfg").write_text(text)
        haproxy = self.enter_context(subprocess.Popen(["haproxy", "-db", "-q", "-f", config]))
        self.callback(haproxy.kill)
        eventually(lambda: _is_listening(BALANCED_PORT))

    @contextlib.contextmanager
    def cut(self, routes, ports=LINKS + ETCD):
        """Drops what goes from one node to the other of each pair, to or from these of their ports."""
        numbers = ", ".join(str(node.port + shift) for node in self._addresses for shift in ports)
        self._nft(
            *(
                f"add rule ip faults cuts ip saddr {self._addresses[source]} "
                f"ip daddr {self._addresses[target]} tcp {end} {{ {numbers} }} drop"
                for source, target in routes
                for end in ("sport", "dport")
            )
        )
        try:
            yield
        finally:
            self._nft("flush chain ip faults cuts")
