"""A real node in a directory of its own, on loopback."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pika
import psutil

from tests.support.waiting import PATIENCE_S, eventually
from tests.support.wire import Wire

BIN = Path(sys.executable).parent
# A node also takes its port plus 10000, 10020, 20000, 21000 and 22000. Within this choice those never
# meet, and all lie below the ports that the kernel gives to clients.
PORTS = [port for port in range(6000, 7000) if port % 40 < 20]
PORT_SHIFTS = (0, 10000, 10020, 20000, 21000, 22000)
# Without cached bytecode, every start and every command would compile the broker again.
NOT_INHERITED = ("RABBITMQ_", "XDG_", "PYTHONDONTWRITEBYTECODE")


def claim_port():
    """A free port, and a socket that keeps other test processes off it until it is closed."""
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0leveret-test-port-{port}")
            for shift in PORT_SHIFTS:
                socket.create_server(("127.0.0.1", port + shift)).close()
        except OSError:
            claim.close()
        else:
            return port, claim
    raise AssertionError("no port is free")


class Node:
    def __init__(self, directory, workers=3, config="", plugins="", env=None):
        """`config` is added to rabbitmq.conf. `plugins` is the enabled_plugins list, or None for no file."""
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port, self._claim = claim_port()
        self.name = f"test{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.data_dir = self.directory / "data" / self.name
        self.config_file = self.directory / "rabbitmq.conf"
        self.config_file.write_text(f"workers = {workers}\n{config}\n")
        if plugins is not None:
            (self.directory / "enabled_plugins").write_text(f"[{plugins}].\n")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
        self.env = inherited | {
            "HOME": str(self.directory),
            "SYS_PREFIX": str(self.directory),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "log"),
            "RABBITMQ_CONFIG_FILE": str(self.config_file),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            **(env or {}),
        }
        self.command = [BIN / "leveret-server"]
        self.process = None
        self._output = self.directory / "output.txt"
        self._connections = []
        self._wires = []

    def launch(self):
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=output, stderr=output, start_new_session=True
            )
        return self

    def start(self):
        self.launch()
        eventually(lambda: "is running as" in self.output or self.process.poll() is not None)
        assert self.process.poll() is None, self.output + self.log
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE_S) == 0, self.output + self.log

    def kill(self):
        """kill -9 of every process at once."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def restart(self, *, cleanly=True):
        self.stop() if cleanly else self.kill()
        return self.start()

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill()
        self.hang_up_clients()
        self._claim.close()

    def hang_up_clients(self):
        for connection in self._connections:
            with contextlib.suppress(pika.exceptions.AMQPError):
                connection.close()
        for wire in self._wires:
            wire.socket.close()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def log(self):
        path = self.directory / "log" / f"{self.name}.log"
        return path.read_text() if path.exists() else ""

    def children(self):
        """By name, such as "worker 0" or "msg_store_persistent"."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                title = " ".join(child.cmdline())
                if title.startswith("leveret: "):
                    found[title.removeprefix("leveret: ").partition(" (")[0]] = child
        return found

    def kill_children(self, *names):
        """kill -9 of these at once. Returns when each has a successor, which may still be starting."""
        doomed = eventually(lambda: (found := self.children()).keys() >= set(names) and found)
        for name in names:
            doomed[name].kill()
        eventually(
            lambda: (
                self.process.poll() is not None
                or all(self.children().get(name, doomed[name]) != doomed[name] for name in names)
            )
        )

    @contextlib.contextmanager
    def frozen(self, name):
        """That child gets no processor time meanwhile."""
        child = self.children()[name]
        child.suspend()
        try:
            yield
        finally:
            child.resume()

    def worker_of(self, client_port):
        """The name of the process that holds the socket of the client with this port."""
        for name, child in self.children().items():
            if any(one.raddr and one.raddr.port == client_port for one in child.net_connections("tcp")):
                return name
        return None

    def memory(self):
        """Of all its processes, as the memory alarm counts it."""
        supervisor = psutil.Process(self.process.pid)
        return sum(one.memory_full_info().pss for one in (supervisor, *supervisor.children()))

    def stored_size(self, store="msg_store_persistent"):
        size = 0
        for file in (self.data_dir / store).iterdir():
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
        return size

    def connect(self, user="guest", password="guest", vhost="/", **options):
        """A pika connection, which is closed with the node."""
        login = pika.PlainCredentials(user, password)
        parameters = pika.ConnectionParameters("127.0.0.1", self.port, vhost, login, **options)
        self._connections.append(pika.BlockingConnection(parameters))
        return self._connections[-1]

    def channel(self, *, confirms=True):
        channel = self.connect().channel()
        if confirms:
            channel.confirm_delivery()
        return channel

    def wire(self, **options):
        """A bare-socket client with channel 1 open, which is closed with the node."""
        self._wires.append(Wire(self.port))
        return self._wires[-1].open(**options)

    def run(self, command, *arguments, stdin=None):
        return subprocess.run(
            [BIN / command, *map(str, arguments)],
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def ctl(self, *arguments):
        """The output of a leveretctl command that must succeed."""
        done = self.run("leveretctl", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout
