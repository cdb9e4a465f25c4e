"""Quiet clients that note their longest wait. In a process of their own, no job delays them."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Confirm, Exchange, Queue
from pamqp.header import ContentHeader

from perf.client import CHANNEL, Client
from perf.errors import PerfError
from perf.nodes import Node

PATIENCE_S = 600.0
ROUNDS_MAX = 10
# What each kind waits for, and its pause between tries.
PAUSES_S = {"delivery": 0.005, "confirm": 0.02, "declare": 0.05}


@dataclass
class Wait:
    """`cpu_ms` is the most that the awaited process computed within one wait. Other load hardly moves it."""

    ms: float = 0
    cpu_ms: float = 0


@dataclass
class _Bystander:
    kind: str
    pids: list[int]
    attempt: Callable[[], object]
    longest: Wait = field(default_factory=Wait)

    def run(self, leave: threading.Event) -> None:
        while not leave.wait(PAUSES_S[self.kind]):
            began_s, before = time.monotonic(), list(map(_cpu_s, self.pids))
            self.attempt()
            used_s = max(_cpu_s(pid) - cpu_s for pid, cpu_s in zip(self.pids, before, strict=True))
            self.longest.ms = max(self.longest.ms, (time.monotonic() - began_s) * 1000)
            self.longest.cpu_ms = max(self.longest.cpu_ms, used_s * 1000)


def _cpu_s(pid: int) -> float:
    # What clock_getcpuclockid(3) gives. The figures in /proc move only every 10 ms.
    return time.clock_gettime(~pid << 3 | 2)


def message(queue: str, *, persistent: bool = False) -> bytes:
    header = ContentHeader(body_size=1, properties=Basic.Properties(delivery_mode=1 + persistent))
    parts = (Basic.Publish(routing_key=queue), header, ContentBody(b"."))
    return b"".join(frame.marshal(part, CHANNEL) for part in parts)


def _delivering(client: Client) -> Callable[[], object]:
    """An exclusive queue lives in its connection's worker, so no other process takes part."""
    queue = client.call(Queue.Declare(exclusive=True), Queue.DeclareOk).queue or ""
    client.call(Basic.Consume(queue=queue, no_ack=True), Basic.ConsumeOk)
    data = message(queue)
    return lambda: client.exchange(data, Basic.Deliver)


def _confirming(client: Client) -> Callable[[], object]:
    declare = Queue.Declare(queue="bystander", durable=True, arguments={"x-max-length": 10})
    client.call(declare, Queue.DeclareOk)
    client.call(Confirm.Select(), Confirm.SelectOk)
    data = message("bystander", persistent=True)
    return lambda: client.exchange(data, Basic.Ack)


def _declaring(client: Client) -> Callable[[], object]:
    def attempt() -> None:
        client.call(Exchange.Declare(exchange="bystander"), Exchange.DeclareOk)
        client.call(Exchange.Delete(exchange="bystander"), Exchange.DeleteOk)

    return attempt


def _connect(node: Node, pids: dict[str, int], clients: ExitStack) -> list[_Bystander]:
    def connect() -> Client:
        return clients.enter_context(Client(node.address, PATIENCE_S))

    workers = [pid for name, pid in pids.items() if name.startswith("worker")]
    by_worker: dict[int, Client] = {}
    for _ in range(ROUNDS_MAX):
        # A new connection goes to the worker that has fewest.
        some = [connect() for _ in workers]
        placed = node.workers_by_client_port()
        by_worker |= {placed[client.socket.getsockname()[1]]: client for client in some}
        if len(by_worker) == len(workers):
            break
    else:
        raise PerfError(f"{ROUNDS_MAX} rounds of connections did not reach every worker")
    return [
        *(_Bystander("delivery", [pids[f"worker {n}"]], _delivering(one)) for n, one in by_worker.items()),
        _Bystander("confirm", [pids["msg_store_persistent"]], _confirming(connect())),
        _Bystander("declare", [pids["supervisor"]], _declaring(connect())),
    ]


def _watch(node: Node, pids: dict[str, int], parent: Connection) -> None:
    leave = threading.Event()
    try:
        with ExitStack() as clients:
            bystanders = _connect(node, pids, clients)
            with ThreadPoolExecutor(len(bystanders)) as threads:
                running = [threads.submit(one.run, leave) for one in bystanders]
                try:
                    parent.send({})
                    parent.recv()
                finally:
                    leave.set()
            for one in running:
                one.result()
    except (PerfError, OSError) as error:
        return parent.send(PerfError(f"a bystander failed: {error}"))
    waits = {kind: [one.longest for one in bystanders if one.kind == kind] for kind in PAUSES_S}
    parent.send(
        {kind: Wait(max(w.ms for w in some), max(w.cpu_ms for w in some)) for kind, some in waits.items()}
    )


@contextmanager
def watching(node: Node) -> Iterator[dict[str, Wait]]:
    """Fills in the longest wait of each kind as the block ends."""

    def receive() -> dict[str, Wait]:
        answer: dict[str, Wait] | PerfError = ours.recv()
        if isinstance(answer, PerfError):
            raise answer
        return answer

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_watch, args=(node, node.pids_by_name(), theirs))
    process.start()
    theirs.close()
    try:
        waits = receive()
        yield waits
        ours.send(None)
        waits |= receive()
    finally:
        process.kill()
        process.join()
        ours.close()
