"""The etcd member that a disc node runs as a child."""

import contextlib
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import msgspec
import trio

from broker.cluster import files
from broker.cluster.errors import ClusterError
from broker.cluster.keys import NodeRecord, https_url
from broker.config.settings import Cluster

log = logging.getLogger("leveret.cluster")

STOP_S: Final = 3.0  # Then it is killed, which loses nothing.
RESTART_S: Final = 0.5
RESTART_MAX_S: Final = 10.0
VERSION_PATIENCE_S: Final = 30.0
_REMOVED: Final = "permanently removed"
_SOCKET_NAME: Final = "recovery:0"  # etcd wants host:port here, and makes a file of that name.
# Asks for SIGKILL when the parent dies, which lasts through exec.
_LAUNCHER: Final = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)


class _LogLine(msgspec.Struct):
    level: str = ""
    msg: str = ""
    error: str = ""


def find_binary(settings: Cluster) -> str:
    if path := shutil.which(settings.etcd_binary):
        return os.path.abspath(path)
    raise ClusterError(
        f"a disc node runs etcd 3.4 or later, and the program '{settings.etcd_binary}' was not found. "
        "Install it (on Debian and Ubuntu: 'apt-get install etcd-server', then "
        "'systemctl disable --now etcd'), or name it in cluster.etcd.binary"
    )


def listening_address(settings: Cluster, port: int) -> str:
    """Raises ClusterError if the port cannot be had."""
    host = settings.interface or "0.0.0.0"  # Go takes this for IPv6 too.
    try:
        with socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ) as probe:
            return https_url(probe.getsockname()[0], port)
    except OSError as error:
        raise ClusterError(
            f"etcd cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}; "
            "cluster.etcd.peer_port and cluster.etcd.client_port choose others"
        ) from error


class EtcdMember:
    def __init__(self, directory: Path, lock_fd: int, nursery: trio.Nursery) -> None:
        self.directory = directory
        self.failure: str | None = None  # Why it last ended unasked.
        self.failures = 0
        self._lock_fd, self._nursery = lock_fd, nursery
        self._scope: trio.CancelScope | None = None
        self._ended = trio.Event()
        self._ended.set()

    @property
    def has_data(self) -> bool:
        return any(self.directory.glob("member/wal/*.wal"))

    @property
    def has_snapshot(self) -> bool:
        return any(self.directory.glob("member/snap/*.snap"))

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    def start(self, settings: Cluster, node: NodeRecord, ca_file: str, pair_file: str, *flags: str) -> None:
        """Without data, `flags` must say which cluster it is to be in."""
        serving = [
            f"--listen-client-urls={listening_address(settings, node.client_port)}",
            f"--advertise-client-urls={node.client_url}",
            *_tls_flags("--", ca_file, pair_file),
        ]
        self._launch(settings, node, [*serving, *_tls_flags("--peer-", ca_file, pair_file), *flags])

    def start_alone(self, settings: Cluster, node: NodeRecord, ca_file: str, pair_file: str) -> Path:
        """Drops every other member, and serves only the socket file that is returned."""
        (self.directory / _SOCKET_NAME).unlink(missing_ok=True)
        serving = [f"--{use}-client-urls=unix://{_SOCKET_NAME}" for use in ("listen", "advertise")]
        # Forcing cuts from the log entries that the database may have applied, so a member that replayed
        # the log would differ from this one. Once there is a snapshot, newcomers get the database instead.
        forcing = ["--force-new-cluster", "--snapshot-count=1"]
        self._launch(settings, node, [*serving, *_tls_flags("--peer-", ca_file, pair_file), *forcing])
        return self.directory / _SOCKET_NAME

    async def stop(self) -> None:
        if self._scope:
            self._scope.cancel()
        await self._ended.wait()
        self.failure, self.failures = None, 0

    async def erase(self) -> None:
        await self.stop()
        await trio.to_thread.run_sync(files.remove, self.directory)

    def _launch(self, settings: Cluster, node: NodeRecord, flags: Sequence[str]) -> None:
        assert not self.is_running
        command = [
            find_binary(settings),
            f"--name={node.node_id}",
            f"--data-dir={self.directory}",
            f"--listen-peer-urls={listening_address(settings, node.peer_port)}",
            f"--initial-advertise-peer-urls={node.peer_url}",
            f"--quota-backend-bytes={settings.etcd_quota}",
            *("--pre-vote", "--auto-compaction-mode=periodic", "--auto-compaction-retention=5m"),
            "--snapshot-count=10000",  # That many entries stay in memory.
            *("--logger=zap", "--log-outputs=stderr", "--log-level=warn"),
            *flags,
        ]
        self.directory.mkdir(mode=0o700, exist_ok=True)
        files.sync(self.directory.parent)
        self._scope, self._ended = trio.CancelScope(), trio.Event()
        self.failure, self.failures = None, 0
        self._nursery.start_soon(self._keep_running, command, self._scope, self._ended)

    async def _keep_running(self, command: list[str], scope: trio.CancelScope, ended: trio.Event) -> None:
        try:
            with scope:
                while True:
                    began = trio.current_time()
                    status, self.failure = await self._run(command)
                    self.failures = self.failures + 1 if trio.current_time() - began < RESTART_MAX_S else 1
                    # Without its data, it must not vote under its old id.
                    if status == 0 or _REMOVED in self.failure or not self.has_data:
                        log.warning("the etcd member has ended: %s", self.failure)
                        return
                    log.error("the etcd member ended, and is started again: %s", self.failure)
                    await trio.sleep(min(RESTART_S * self.failures, RESTART_MAX_S))
        finally:
            ended.set()

    async def _run(self, command: list[str]) -> tuple[int, str]:
        try:
            # Asked each time, since a package may have replaced the program.
            command = [*command, await _peer_address_flag(command[0])]
            # Not through trio, which would start it from a thread, whose end counts as the parent's death.
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LAUNCHER, str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self.directory,
                env=_environment(),
                pass_fds=[self._lock_fd],
                process_group=0,  # Ctrl-C must leave it running until the node has handed over.
            )
        except (OSError, ClusterError) as error:
            return 1, str(error)
        assert process.stdout
        output = trio.lowlevel.FdStream(os.dup(process.stdout.fileno()))
        process.stdout.close()
        try:
            last_words = await _relay(output)
        finally:
            with trio.CancelScope(shield=True):
                process.terminate()
                with trio.move_on_after(STOP_S):
                    await _relay(output)
                process.kill()
                status = await trio.to_thread.run_sync(process.wait)
                output.close()
        return status, f"it was killed by signal {-status}" if status < 0 else last_words


def _environment() -> dict[str, str]:
    """ETCD_* would clash with the flags, and a proxy would carry the members' traffic."""
    return {name: value for name, value in os.environ.items() if name == "ETCD_UNSUPPORTED_ARCH"}


async def _peer_address_flag(binary: str) -> str:
    """A peer is known by the cookie, whichever of its addresses it calls from. 3.6 renamed the flag."""
    output = f"nothing within {VERSION_PATIENCE_S:g} s"
    with trio.move_on_after(VERSION_PATIENCE_S):
        done = await trio.run_process(
            [binary, "--version"],
            capture_stdout=True,
            stderr=subprocess.STDOUT,
            check=False,
            env=_environment(),
        )
        output = done.stdout.decode(errors="replace").strip()
    found = re.search(r"etcd Version: (\d+)\.(\d+)", output)
    if not found or (version := (int(found[1]), int(found[2]))) < (3, 4):
        raise ClusterError(
            f"a disc node needs etcd 3.4 or later, and '{binary} --version' says: {output[:200]!r}"
        )
    return f"--{'experimental-' if version < (3, 6) else ''}peer-skip-client-san-verification"


def _tls_flags(prefix: str, ca_file: str, pair_file: str) -> list[str]:
    flags = (
        f"trusted-ca-file={ca_file}",
        f"cert-file={pair_file}",
        f"key-file={pair_file}",
        "client-cert-auth",
    )
    return [prefix + flag for flag in flags]


async def _relay(output: trio.lowlevel.FdStream) -> str:
    """Logs what it prints until it exits. Returns the line that best says why it did."""
    unread, last, fatal = b"", "it gave no cause", ""
    async for data in output:
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            entry = _LogLine(msg=line.decode(errors="replace"))
            with contextlib.suppress(msgspec.MsgspecError):
                entry = msgspec.json.decode(line, type=_LogLine)
            last = f"{entry.msg}: {entry.error}" if entry.error else entry.msg
            log.debug("etcd: %s", last)
            is_fatal = entry.level in ("fatal", "panic") or last.startswith(("panic:", "flag provided"))
            if not fatal and (is_fatal or _REMOVED in last):
                fatal = last
    return fatal or last
