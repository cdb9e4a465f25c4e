"""The Python face of the C traffic loop."""

import os
import signal
import socket
import ssl
import time
from dataclasses import fields
from typing import Any, Protocol

from perf._c import ffi, lib
from perf.client import decode, explain
from perf.errors import PerfError
from perf.load import Load
from perf.templates import Template, body_size
from perf.totals import Histogram, Totals

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TLS_RECORD_SIZE = 16384
COUNTERS = [field.name for field in fields(Totals) if field.type is int]


class Opened(Protocol):
    """A connection that is ready for traffic."""

    socket: socket.socket
    unread: bytes


class Engine:
    def __init__(self, load: Load, publisher_count: int, consumer_count: int) -> None:
        lanes = list(dict.fromkeys(shape.priority for shape in load.shapes))
        shapes = ffi.new("perf_shape[]", [(body_size(s), lanes.index(s.priority)) for s in load.shapes])
        plan = {
            "run_id": load.run_id,
            "publisher_count": publisher_count,
            "consumer_count": consumer_count,
            "lane_count": len(lanes),
            "shape_count": len(shapes),
            "shapes": shapes,
            "copies": load.copies,
            "window": load.window,
            "confirm_window": load.confirm_window,
            "ack_every": load.ack_every,
            "turn_count": load.turn_count,
            "commit_every": load.commit_every,
            "publish_limit": load.publish_limit,
            "consume_limit": load.consume_limit,
            "publish_gap_ns": 1e9 / load.publish_rate if load.publish_rate else 0,
            "consume_gap_ns": 1e9 / load.consume_rate if load.consume_rate else 0,
            "tls_receive": lib.tls_receive,
            "tls_send": lib.tls_send,
        }
        engine = lib.perf_new(ffi.new("perf_plan *", plan))
        if engine == ffi.NULL:
            raise PerfError(f"cannot start the traffic loop: {os.strerror(ffi.errno)}")
        self._engine = ffi.gc(engine, lib.perf_free)
        self._lent: list[object] = [shapes]  # Memory that C points into.
        self._seconds = self._cpu_seconds = 0.0

    def add(self, client: Opened, templates: list[Template], **role: bool) -> None:
        """Take over a client's socket in a role made of the flags of `perf_role`."""
        client.socket.setblocking(False)
        tls = ffi.new_handle(client.socket) if isinstance(client.socket, ssl.SSLSocket) else ffi.NULL
        array = ffi.new("perf_template[]", [_template_fields(template) for template in templates])
        self._lent += [tls, array, templates]
        parts = {"fd": client.socket.fileno(), "tls": tls, "templates": array, "template_count": len(array)}
        if not lib.perf_add(
            self._engine, ffi.new("perf_role *", parts | role), client.unread, len(client.unread)
        ):
            raise PerfError(f"cannot add a connection to the traffic loop: {os.strerror(ffi.errno)}")

    def run(self, seconds: float) -> bool:
        """Move traffic for at most that long. True when nothing is left to do."""
        began, cpu_began = time.monotonic(), time.thread_time()
        # Held back, because a KeyboardInterrupt raised inside a TLS callback could not pass through C.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        status = lib.perf_run(self._engine, int((began + seconds) * 1e9))
        self._seconds += time.monotonic() - began
        self._cpu_seconds += time.thread_time() - cpu_began
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self.failed:
            raise PerfError(self._explain_fault())
        return bool(status == lib.PERF_FINISHED)

    def stop_publishing(self) -> None:
        lib.perf_stop(self._engine)

    @property
    def failed(self) -> bool:
        return bool(lib.perf_fault_of(self._engine).status != lib.PERF_RUNNING)

    @property
    def seconds(self) -> float:
        return self._seconds

    @property
    def progress(self) -> int:
        """Grows as long as anything moves."""
        raw = lib.perf_totals_of(self._engine)
        return int(raw.published + raw.confirmed + raw.nacked + raw.received)

    def totals(self) -> Totals:
        raw = lib.perf_totals_of(self._engine)
        return Totals(
            seconds=self._seconds,
            cpu_seconds=self._cpu_seconds,
            latency=Histogram(ffi.unpack(raw.latency, lib.PERF_BUCKETS)),
            confirm_latency=Histogram(ffi.unpack(raw.confirm_latency, lib.PERF_BUCKETS)),
            **{name: getattr(raw, name) for name in COUNTERS},
        )

    def _explain_fault(self) -> str:
        fault = lib.perf_fault_of(self._engine)
        if fault.status == lib.PERF_STOPPED_BY_METHOD:
            return explain(decode(ffi.buffer(fault.method, fault.method_size)[:]))
        if fault.status == lib.PERF_SYSTEM_ERROR:
            return f"the traffic loop failed: {os.strerror(fault.error_number)}"
        if fault.status == lib.PERF_MALFORMED:
            return "the broker sent a frame that is malformed or out of place"
        return "the broker hung up"


def _template_fields(template: Template) -> dict[str, object]:
    capacity = dict(ffi.typeof("perf_template").fields)["id_at"].type.length
    if len(template.id_offsets) > capacity:
        raise PerfError(f"a message can hold its own id in at most {capacity} places")
    return {
        "head": ffi.from_buffer("uint8_t[]", template.head),
        "tail": ffi.from_buffer("uint8_t[]", template.tail),
        "head_size": len(template.head),
        "tail_size": len(template.tail),
        "id_count": len(template.id_offsets),
        "id_at": template.id_offsets,
        "turn_at": template.turn_offset,
    }


def tls_receive(handle: Any, into: Any, size: int) -> int:
    stream: ssl.SSLSocket = ffi.from_handle(handle)
    view = memoryview(ffi.buffer(into, size))
    filled = 0
    try:
        # Only whole records are taken: epoll would not report a rest that OpenSSL holds back.
        while size - filled >= TLS_RECORD_SIZE:
            if not (count := stream.recv_into(view[filled:])):
                return filled or -1
            filled += count
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
        pass
    except OSError:
        return filled or -1
    return filled


def tls_send(handle: Any, start: Any, size: int) -> int:
    stream: ssl.SSLSocket = ffi.from_handle(handle)
    view = memoryview(ffi.buffer(start, size))
    sent = 0
    try:
        while sent < size:
            sent += stream.send(view[sent:])
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
        pass
    except OSError:
        return sent or -1
    return sent


ffi.def_extern(error=-1)(tls_receive)
ffi.def_extern(error=-1)(tls_send)
