"""A load in motion: its connections, and the loop that drives them."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from pamqp.commands import Basic, Confirm, Tx

from perf import templates
from perf.address import Address
from perf.client import Client, close_all
from perf.engine import Engine
from perf.errors import PerfError
from perf.load import DIRECT_REPLY_TO, Load
from perf.totals import Totals

# How long Python may go without seeing a signal or a request to stop.
SLICE_S = 0.1
STALL_S = 30.0


class Traffic:
    """Connects on entry. The load's queues must exist by then."""

    def __init__(self, address: Address, load: Load, *, earlier_publishers: int = 0) -> None:
        """`earlier_publishers` sent the backlog to be checked here, under the same run id."""
        self._address = address
        self._load = load
        self._clients: list[Client] = []
        counted_consumers = load.publishers if load.request_reply else load.consumers
        self._engine = Engine(load, len(load.publishers) or earlier_publishers, len(counted_consumers))

    def __enter__(self) -> Self:
        try:
            for queue in self._load.consumers:
                self._add_consumer(queue)
            for queue in self._load.rejecters:
                self._engine.add(self._consume(queue), [], rejects=True)
            for keys in self._load.publishers:
                self._add_publisher(keys)
        except BaseException:
            close_all(self._clients, politely=False)
            raise
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        close_all(self._clients, politely=error_type is None)

    @property
    def failed(self) -> bool:
        return self._engine.failed

    def totals(self) -> Totals:
        return self._engine.totals()

    def run(self, seconds: float = math.inf, stall_s: float = math.inf) -> bool:
        """True when nothing is left to do; False after `seconds`, or `stall_s` in which nothing moved."""
        engine = self._engine
        end = engine.seconds + seconds
        moved_at, progress = engine.seconds, engine.progress
        while not engine.run(min(SLICE_S, max(0, end - engine.seconds))):
            if engine.progress != progress:
                moved_at, progress = engine.seconds, engine.progress
            if engine.seconds >= end or engine.seconds - moved_at >= stall_s:
                return False
        return True

    def stop_publishing(self) -> None:
        self._engine.stop_publishing()

    def finish(self) -> Totals:
        """Stop publishing, wait for all that is due, and raise unless every message is accounted for."""
        self.stop_publishing()
        settled = self.run(stall_s=STALL_S)
        totals = self.totals()
        faults = totals.damage()
        if self._load.copies:
            faults += totals.miscount(self._load.copies)
        if totals.nacked:
            faults.append(f"{totals.nacked:,} messages were nacked")
        if not settled:
            faults.append(f"nothing moved for {STALL_S:.0f} s")
        if faults:
            raise PerfError("; ".join(faults))
        return totals

    def _connect(self) -> Client:
        self._clients.append(Client(self._address))
        return self._clients[-1]

    def _consume(self, queue: str) -> Client:
        load, client = self._load, self._connect()
        if load.prefetch:
            client.call(Basic.Qos(prefetch_count=load.prefetch), Basic.QosOk)
        client.call(Basic.Consume(queue=queue, no_ack=not load.ack_every), Basic.ConsumeOk)
        return client

    def _add_consumer(self, queue: str) -> None:
        load, client = self._load, self._consume(queue)
        if load.request_reply:
            self._engine.add(client, templates.replies(load, client.frame_max), responds=True)
        else:
            self._engine.add(client, [], consumes=True)

    def _add_publisher(self, keys: tuple[str, ...]) -> None:
        load, client = self._load, self._connect()
        if load.confirm_window:
            client.call(Confirm.Select(), Confirm.SelectOk)
        if load.commit_every:
            client.call(Tx.Select(), Tx.SelectOk)
        if load.request_reply:
            client.call(Basic.Consume(queue=DIRECT_REPLY_TO, no_ack=True), Basic.ConsumeOk)
        messages = templates.publishes(load, keys, client.frame_max)
        self._engine.add(client, messages, publishes=True, consumes=load.request_reply)


@contextmanager
def in_background(address: Address, load: Load) -> Iterator[Traffic]:
    """Keep a load going in a thread of its own, and check it at the end."""
    leave = threading.Event()

    def drive() -> None:
        while not leave.is_set() and not traffic.run(SLICE_S):
            pass

    with Traffic(address, load) as traffic, ThreadPoolExecutor(1) as thread:
        driver = thread.submit(drive)
        try:
            yield traffic
        finally:
            leave.set()
        driver.result()
        traffic.finish()
