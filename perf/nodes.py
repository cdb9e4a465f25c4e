"""Throw-away brokers on loopback, and what they cost the machine."""

import http.client
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from perf.address import Address, tls_context
from perf.client import Client
from perf.errors import PerfError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 600.0
STOP_TIMEOUT_S = 30.0
# A node's other ports lie at these distances from its AMQP port, all below the ephemeral range.
TLS_OFFSET, EPMD_OFFSET, MANAGEMENT_OFFSET, CLUSTER_OFFSET = -1, -2, 10_000, 20_000
ETCD_OFFSETS = (21_000, 22_000)
BASE_PORTS = range(10_004, 10_760, 4)
_ports_in_use: set[int] = set()


@dataclass(frozen=True)
class Setup:
    """Which brokers to start, and how."""

    brokers: tuple[str, ...]
    rabbitmq_home: Path | None = None
    workers: int | None = None
    parent_directory: Path | None = None
    handoff: bool = True
    leveret_home: Path | None = None
    nats_server: Path | None = None


class Node(ABC):
    def __init__(self, setup: Setup, directory: Path, *, tls: bool, management: bool) -> None:
        self._setup = setup
        self.directory = directory
        self._management = management
        self._port = _free_base_port()
        self._server: subprocess.Popen[bytes] | None = None
        self._founder = self
        self._cookie: dict[str, str] = {}
        self.name = f"perf{self._port}@localhost"
        self.product = ""
        self.address = self.tls_address = Address(LOOPBACK, self._port)
        settings = {"distribution.listener.interface": LOOPBACK, **self._settings()}
        if management:
            settings |= {"management.tcp.ip": LOOPBACK, "management.tcp.port": self._port + MANAGEMENT_OFFSET}
        if tls:
            settings |= self._enable_tls()
        (directory / "rabbitmq.conf").write_text(
            "".join(f"{key} = {value}\n" for key, value in settings.items())
        )

    @abstractmethod
    def _settings(self) -> dict[str, object]: ...

    @abstractmethod
    def _launch(self) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def _launch_control(self, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]: ...

    def prepare_to_join(self, founder: "Node", cookie: str) -> None:
        self._founder, self._cookie = founder, {"RABBITMQ_ERLANG_COOKIE": cookie}

    def control(self, *arguments: str) -> str:
        """A command of leveretctl or rabbitmqctl. Returns what was printed meanwhile."""
        output = self.directory / "output"
        size_before = output.stat().st_size
        if self._launch_control(arguments).wait():
            raise self._failure(f"refused {arguments[0]}")
        return output.read_bytes()[size_before:].decode(errors="replace")

    def request(self, method: str, path: str, body: object = None) -> bytes:
        """Of the HTTP API, as guest."""
        headers = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Type": "application/json"}
        port = self._port + MANAGEMENT_OFFSET
        with closing(http.client.HTTPConnection(LOOPBACK, port, START_TIMEOUT_S)) as connection:
            connection.request(method, f"/api/{path}", None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status >= http.client.BAD_REQUEST:
            raise PerfError(f"{method} /api/{path} gave {response.status}: {answer.decode(errors='replace')}")
        return answer

    def syncs(self) -> int:
        """Leveret's, so far. It needs management."""
        return int(json.loads(self.request("GET", f"nodes/{self.name}"))["io_sync_count"])

    def workers_by_client_port(self) -> dict[int, int]:
        rows = self.control("list_connections", "--silent", "peer_port", "worker").splitlines()
        return {int(port): int(number) for port, number in map(str.split, rows)}

    def pids_by_name(self) -> dict[str, int]:
        """Leveret's, such as "worker 0"."""
        supervisor, *children = self.processes()
        titles = {" ".join(child.cmdline()): child.pid for child in children}
        pids = {title.removeprefix("leveret: ").partition(" (")[0]: pid for title, pid in titles.items()}
        return pids | {"supervisor": supervisor.pid}

    def _failure(self, what: str) -> PerfError:
        last_lines = (self.directory / "output").read_text(errors="replace").splitlines()[-20:]
        return PerfError("\n".join([f"{type(self).__name__} {what}. Its last output:", *last_lines]))

    def start(self) -> float:
        """Returns the seconds until the first handshake."""
        began = time.monotonic()
        self._server = server = self._launch()
        while server.poll() is None and time.monotonic() - began < START_TIMEOUT_S:
            with suppress(PerfError):
                self.product = self._greet()
                return time.monotonic() - began
            time.sleep(0.01)
        raise self._failure("did not start")

    def _greet(self) -> str:
        """Returns the product's name."""
        with Client(self.address) as client:
            return client.product

    def stop(self) -> None:
        processes = self.processes()
        try:
            if self._server:
                self._server.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._server.wait(STOP_TIMEOUT_S)
        finally:
            self._kill(processes)

    def kill(self) -> None:
        """`kill -9` of the whole node."""
        processes = self.processes()
        # Frozen first, so that no process can react to the death of another.
        _signal_all(processes, signal.SIGSTOP)
        self._kill(processes)

    def freeze(self) -> None:
        _signal_all(self.processes(), signal.SIGSTOP)

    @property
    def running(self) -> bool:
        return self._server is not None and self._server.poll() is None

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._server and self.running:
                root = psutil.Process(self._server.pid)
                return [root, *root.children(recursive=True)]
        return []

    def cpu_seconds(self) -> float:
        # The first four are user and system time, its own and that of the children it has reaped.
        return self._sum(lambda process: sum(process.cpu_times()[:4]))

    def pss_bytes(self) -> float:
        return self._sum(lambda process: process.memory_full_info().pss)

    def descriptors(self) -> float:
        return self._sum(lambda process: process.num_fds())

    def disk_bytes(self) -> int:
        blocks = 0
        for folder, _, names in os.walk(self.directory / "data"):
            for name in names:
                with suppress(FileNotFoundError):
                    blocks += Path(folder, name).lstat().st_blocks
        return blocks * 512

    def free_disk_bytes(self) -> int:
        return shutil.disk_usage(self.directory).free

    def _sum(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def _kill(self, processes: list[psutil.Process]) -> None:
        _signal_all(processes, signal.SIGKILL)
        if self._server:
            self._server.wait()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while any(map(_holds_resources, processes)) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _spawn(self, command: list[str], **variables: str) -> subprocess.Popen[bytes]:
        # The user's own broker settings, and with them its data, must stay out of reach.
        foreign = ("RABBITMQ_", "LEVERET_", "ERL_", "XDG_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        environment |= {
            "HOME": str(self.directory),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_NODE_IP_ADDRESS": LOOPBACK,
            "RABBITMQ_NODE_PORT": str(self._port),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "log"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
        }
        try:
            with (self.directory / "output").open("ab") as output:
                return subprocess.Popen(
                    command,
                    env=environment | self._cookie | variables,
                    cwd=self.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
        except OSError as error:
            raise PerfError(f"cannot run {command[0]}: {error.strerror}") from error

    def _enable_tls(self) -> dict[str, object]:
        certificate, key = make_certificate(self.directory)
        port = self._port + TLS_OFFSET
        self.tls_address = Address(LOOPBACK, port, tls=tls_context({"cacertfile": str(certificate)}))
        return {
            "listeners.ssl.default": f"{LOOPBACK}:{port}",
            "ssl_options.cacertfile": certificate,
            "ssl_options.certfile": certificate,
            "ssl_options.keyfile": key,
            "ssl_options.verify": "verify_none",
            "ssl_options.fail_if_no_peer_cert": "false",
        }


class Leveret(Node):
    def _settings(self) -> dict[str, object]:
        settings: dict[str, object] = {} if self._setup.handoff else {"connection_handoff": "false"}
        return settings | ({"workers": self._setup.workers} if self._setup.workers else {})

    def _launch(self) -> subprocess.Popen[bytes]:
        return self._spawn([self._find("leveret-server")])

    def _launch_control(self, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]:
        return self._spawn([self._find("leveretctl"), *arguments])

    def _find(self, script: str) -> str:
        home = self._setup.leveret_home
        return str(home / "bin" / script if home else Path(sys.executable).with_name(script))


class RabbitMQ(Node):
    _epmd: subprocess.Popen[bytes] | None = None

    def _settings(self) -> dict[str, object]:
        return {}

    def _launch(self) -> subprocess.Popen[bytes]:
        server = self._find("rabbitmq-server")
        plugins = "[rabbitmq_management].\n" if self._management else "[].\n"
        (self.directory / "enabled_plugins").write_text(plugins)
        # Left to itself, Erlang would start its port mapper as a daemon that outlives the run.
        if self._founder is self and not self._epmd:
            self._epmd = self._spawn(["epmd"], **self._variables())
        return self._spawn([server], **self._variables())

    def _launch_control(self, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]:
        return self._spawn([self._find("rabbitmqctl"), *arguments], **self._variables())

    def _find(self, script: str) -> str:
        home = self._setup.rabbitmq_home
        assert home is not None
        # The second is where Debian and conda keep the script that their wrappers call.
        folders = [home / "sbin", home / "lib/rabbitmq/sbin", home / "bin"]
        if path := shutil.which(script, path=os.pathsep.join(map(str, folders))):
            return path
        raise PerfError(f"no {script} in {', '.join(map(str, folders))}")

    def _variables(self) -> dict[str, str]:
        return {
            "PATH": os.pathsep.join([f"{self._setup.rabbitmq_home}/bin", os.environ.get("PATH", os.defpath)]),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._founder._port + EPMD_OFFSET),
            "RABBITMQ_DIST_PORT": str(self._port + CLUSTER_OFFSET),
            # rabbitmqctl is an Erlang node too, and listens.
            "RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }

    def stop(self) -> None:
        # Its data is about to be deleted, and a clean stop takes seconds.
        self.kill()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()


BROKERS: dict[str, type[Leveret] | type[RabbitMQ]] = {"leveret": Leveret, "rabbitmq": RabbitMQ}


@contextmanager
def temporary_node(
    setup: Setup, broker: str | type[Node], *, tls: bool = False, management: bool = False
) -> Iterator[Node]:
    """A node that is ready to start. Nothing of it remains afterwards."""
    with tempfile.TemporaryDirectory(prefix="leveret-perf-", dir=setup.parent_directory) as directory:
        kind = BROKERS[broker] if isinstance(broker, str) else broker
        node = kind(setup, Path(directory), tls=tls, management=management)
        try:
            yield node
        finally:
            node.stop()
            _ports_in_use.discard(node.address.port)


def make_certificate(directory: Path) -> tuple[Path, Path]:
    """A self-signed certificate for loopback, and its key."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "2",
        "-subj",
        "/CN=localhost",
    ]
    command += ["-addext", f"subjectAltName=IP:{LOOPBACK}", "-out", str(certificate), "-keyout", str(key)]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise PerfError(f"TLS needs the openssl command to make a certificate: {error}") from error
    return certificate, key


def _signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _holds_resources(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _free_base_port() -> int:
    """Not that of a node that has yet to start."""
    offsets = (0, TLS_OFFSET, EPMD_OFFSET, MANAGEMENT_OFFSET, CLUSTER_OFFSET, *ETCD_OFFSETS)
    for port in random.SystemRandom().sample(BASE_PORTS, len(BASE_PORTS)):
        if port in _ports_in_use:
            continue
        with suppress(OSError):
            for offset in offsets:
                socket.create_server((LOOPBACK, port + offset)).close()
            _ports_in_use.add(port)
            return port
    raise PerfError(f"no free port between {BASE_PORTS.start} and {BASE_PORTS.stop}")
