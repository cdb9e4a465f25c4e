"""One run of a command: the node that it talks to, and how it prints."""

import functools
import os
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import click

from broker.calls import operation_client
from broker.calls.operations import Perform
from broker.config.environment import Environment, find_control_socket, read_environment, split_node_address
from broker.config.errors import printable
from broker.config.settings import LINK_PORT


class Exit(IntEnum):
    """RabbitMQ's exit codes, which are those of sysexits.h."""

    OK = 0  # For a refusal that RabbitMQ lets pass. It is shown as a warning.
    USAGE = 64
    DATA = 65
    NO_USER = 67
    UNAVAILABLE = 69
    SOFTWARE = 70
    TIMEOUT = 75
    CONFIG = 78


class Failure(Exception):
    def __init__(self, code: Exit, text: str, **details: Any) -> None:
        """The details go into the error's JSON."""
        super().__init__(text)
        self.code, self.details = code, details


class DryRunEnd(Exception):
    pass


class NodeDown(Failure):
    is_absent = False  # It was not there to begin with, so nothing was asked of it.


@dataclass
class Session:
    node_option: str | None = None
    vhost: str = "/"
    timeout_s: float | None = None
    longnames: bool = False
    quiet: bool = False
    silent: bool = False
    table_headers: bool = True
    formatter: str = "table"
    erlang_cookie: str | None = None
    dry_run: bool = False
    has_printed: bool = False
    is_remote: bool = False  # The last call went to a link port.

    @functools.cached_property
    def environment(self) -> Environment:
        cookie = {"RABBITMQ_ERLANG_COOKIE": self.erlang_cookie} if self.erlang_cookie else {}
        return read_environment({**os.environ, **cookie})

    @functools.cached_property
    def node(self) -> str:
        if not self.node_option and not self.longnames:
            return self.environment.node_name
        long_names = self.longnames or (self.environment.get("USE_LONGNAME") or "").lower() in (
            "true",
            "1",
            "yes",
        )
        return split_node_address(
            self.node_option or self.environment.get("NODENAME") or "rabbit", long_names
        )[0]

    def call(self, operation: str, /, **arguments: Any) -> Any:
        if self.dry_run:
            raise DryRunEnd
        path = find_control_socket(self.node)
        try:
            if port := self._link_port(path):
                return self._call_remotely(port, Perform(operation, arguments))
            return operation_client.perform(path, operation, arguments, self.timeout_s)
        except TimeoutError:
            raise self.timed_out(operation) from None
        except (UnicodeError, OverflowError) as error:
            cause = (
                "is not UTF-8 text" if isinstance(error, UnicodeError) else "holds a number that is too large"
            )
            raise Failure(Exit.DATA, f"an argument {cause}") from None
        except OSError as error:
            down = NodeDown(Exit.UNAVAILABLE, self._unreachable(path, error))
            down.is_absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
            raise down from None

    def _link_port(self, path: str) -> int | None:
        """None for a node on this host."""
        if self.node_option and (port := split_node_address(self.node_option)[1]):
            return port
        own = os.uname().nodename
        is_here = self.node.partition("@")[2] in ("localhost", "127.0.0.1", own, own.partition(".")[0])
        is_here = is_here or self.node == self.environment.node_name or os.path.exists(path)
        return None if is_here or not self.environment.has_cookie else LINK_PORT

    def _call_remotely(self, port: int, call: Perform) -> Any:
        from broker.cli import remote

        self.is_remote = True
        try:
            return remote.perform(self.environment, self.node, port, call, self.timeout_s)
        except ConnectionError as error:
            raise NodeDown(
                Exit.UNAVAILABLE, f"unable to perform an operation on node '{self.node}': {error}"
            ) from None

    def timed_out(self, what: str) -> Failure:
        return Failure(
            Exit.TIMEOUT, f"operation {what} on node {self.node} timed out after {self.timeout_s:g} s"
        )

    def _unreachable(self, path: str, error: OSError) -> str:
        is_absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
        cause = "it is not running on this host as this user" if is_absent else error.strerror or str(error)
        return (
            f"unable to perform an operation on node '{self.node}': {cause} (its socket is {path}). "
            "-n NODE or RABBITMQ_NODENAME names another node"
        )

    @property
    def is_plain(self) -> bool:
        return self.formatter in ("table", "pretty_table")

    @property
    def has_banner(self) -> bool:
        return self.formatter not in ("json", "csv") and not (self.quiet or self.silent)

    def banner(self, *lines: str) -> None:
        """It comes before any change, since a dry run ends here."""
        if self.has_banner:
            self.say(*lines)
        if self.dry_run:
            raise DryRunEnd

    def say(self, *lines: str) -> None:
        self.write("\n".join(map(printable, lines)) + "\n" * bool(lines))

    def write(self, text: str) -> None:
        """Its control characters have been spelled out."""
        self.has_printed = True
        click.echo(text, nl=False)

    def warn(self, text: str) -> None:
        click.echo(f"Warning: {printable(text)}", err=True)
