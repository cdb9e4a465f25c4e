"""NATS as a second peer. Its core keeps nothing and takes no acks, so it runs plain loads only."""

import json
import socket
import subprocess
from contextlib import closing, suppress
from typing import Self

from perf import templates
from perf.address import Address
from perf.client import REPLY_TIMEOUT_S
from perf.errors import PerfError
from perf.load import Load
from perf.nodes import LOOPBACK, Node
from perf.traffic import Traffic


class NatsClient:
    def __init__(self, address: Address, subjects: tuple[str, ...] = ()) -> None:
        """Returns once the server has the subscriptions."""
        self.unread = b""
        try:
            self.socket = socket.create_connection((address.host, address.port), REPLY_TIMEOUT_S)
        except OSError as error:
            raise PerfError(f"cannot connect to {address}: {error}") from error
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self.product = f"NATS {json.loads(self._line().removeprefix(b'INFO'))['version']}"
            lines = [f"SUB {subject} {number}\r\n" for number, subject in enumerate(subjects)]
            self.socket.sendall("".join(['CONNECT {"verbose":false}\r\n', *lines, "PING\r\n"]).encode())
            while (line := self._line()) != b"PONG":
                if line.startswith(b"-ERR"):
                    raise ValueError(line.decode(errors="replace"))
        except (OSError, ValueError, KeyError) as error:
            self.close()
            raise PerfError(f"no NATS server answers at {address}: {error}") from error

    def _line(self) -> bytes:
        while b"\r\n" not in self.unread:
            if not (data := self.socket.recv(4096)):
                raise ValueError("it hung up")
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\r\n")
        return line

    def close(self) -> None:
        self.socket.close()


class Nats(Node):
    def _settings(self) -> dict[str, object]:
        return {}

    def _launch(self) -> subprocess.Popen[bytes]:
        return self._spawn([str(self._setup.nats_server), "--addr", LOOPBACK, "--port", str(self._port)])

    def _launch_control(self, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]:
        raise PerfError(f"NATS has no command {arguments[0]}")

    def _greet(self) -> str:
        with closing(NatsClient(self.address)) as client:
            return client.product


def _subject(load: Load, key: str) -> str:
    return ".".join(filter(None, (load.exchange, key))).replace("#", ">")


class NatsTraffic(Traffic):
    """A queue becomes its consumer's subscriptions."""

    def __init__(self, address: Address, load: Load) -> None:
        super().__init__(address, load)
        self._nats_clients: list[NatsClient] = []

    def __enter__(self) -> Self:
        load = self._load
        keys_of = {queue.name: queue.binding_keys or (queue.name,) for queue in load.queues}
        try:
            for queue in load.consumers:
                client = self._subscribe(tuple(_subject(load, key) for key in keys_of[queue]))
                self._engine.add(client, [], consumes=True, speaks_nats=True)
            for keys in load.publishers:
                messages = [templates.for_nats(_subject(load, key), load.shapes[0]) for key in keys]
                self._engine.add(self._subscribe(()), messages, publishes=True, speaks_nats=True)
        except BaseException:
            self.__exit__(None)
            raise
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for client in self._nats_clients:
            with suppress(OSError):
                client.close()

    def _subscribe(self, subjects: tuple[str, ...]) -> NatsClient:
        self._nats_clients.append(NatsClient(self._address, subjects))
        return self._nats_clients[-1]
