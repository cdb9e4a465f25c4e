"""Large operations of one client or operator, which must hold up nobody else.

Each prepares a fresh broker, and then does its operation within `bench.watched()`.
"""

import json
import random
import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from pamqp import commands, frame
from pamqp.common import FieldTable

from perf.bystanders import PATIENCE_S, message
from perf.client import CHANNEL, Client
from perf.errors import PerfError
from perf.load import OWN_ID, Queue, Shape, declare_queue
from perf.nodes import Node
from perf.traffic import Traffic
from perf.workloads import pairs

QUEUE, DEAD = "perf.job.0", "perf.dead"
QUORUM: FieldTable = {"x-queue-type": "quorum"}
PERSISTENT = Shape(100, persistent=True)
POLICIES = 100
POLL_S = 0.05
SAMPLING_S = 6.0  # Longer than collect_statistics_interval.
_ACK = struct.Struct(">BHIHHQBB")


class Bench(Protocol):
    @property
    def nodes(self) -> list[Node]:
        """Clients and bystanders are on the first."""

    def watched(self, starting: Node | None = None) -> AbstractContextManager[None]:
        """A node that is `starting` is started first, and that counts."""


def _connect(bench: Bench) -> Client:
    return Client(bench.nodes[0].address, PATIENCE_S)


def _until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise PerfError(f"{what} within {PATIENCE_S:.0f} s")
        time.sleep(POLL_S)


def _await_depth(client: Client, queue: str, depth: int) -> None:
    question = commands.Queue.Declare(queue=queue, passive=True)
    _until(
        lambda: client.call(question, commands.Queue.DeclareOk).message_count == depth,
        f"{queue} did not come to {depth:,} messages",
    )


def _set_policy(bench: Bench, pattern: str, definition: dict[str, Any]) -> None:
    policy = {"pattern": pattern, "definition": definition, "priority": 1, "apply-to": "queues"}
    bench.nodes[0].request("PUT", "policies/%2F/job", policy)


# Many queues


def _definitions(count: int, vhost: str = "/", arguments: FieldTable | None = None) -> dict[str, Any]:
    names = [f"perf.job.{number}" for number in range(count)]
    queue = {"vhost": vhost, "durable": True, "auto_delete": False, "arguments": arguments or {}}
    binding = {"vhost": vhost, "source": "perf", "destination_type": "queue", "arguments": {}}
    return {
        "vhosts": [{"name": vhost}],
        "exchanges": [queue | {"name": "perf", "type": "topic", "arguments": {}}],
        "queues": [queue | {"name": name} for name in names],
        "bindings": [binding | {"destination": name, "routing_key": name} for name in names],
    }


def _import(bench: Bench, definitions: dict[str, Any]) -> None:
    node = bench.nodes[0]
    (path := node.directory / "definitions.json").write_text(json.dumps(definitions))
    node.control("import_definitions", str(path))


def _change_policy(bench: Bench, count: int, pattern: str) -> None:
    policies = [
        {"vhost": "/", "name": f"p{n}", "pattern": rf"^team{n}\.", "definition": {"max-length": n}}
        for n in range(POLICIES)
    ]
    _import(bench, _definitions(count) | {"policies": policies})
    with bench.watched():
        _set_policy(bench, pattern, {"max-length": 1000})


def _import_queues(bench: Bench, count: int) -> None:
    definitions = _definitions(count)
    with bench.watched():
        _import(bench, definitions)


def _run_command(bench: Bench, count: int, *arguments: str) -> None:
    _import(bench, _definitions(count))
    with bench.watched():
        printed = bench.nodes[0].control(*arguments)
    if printed.count("perf.job.") < count:
        raise PerfError(f"{arguments[0]} left queues out")


def _request(bench: Bench, count: int, method: str, path: str) -> None:
    _import(bench, _definitions(count, "big"))
    bench.nodes[0].control("set_permissions", "--vhost", "big", "guest", ".*", ".*", ".*")
    with bench.watched():
        bench.nodes[0].request(method, path)


def _sample(bench: Bench, count: int) -> None:
    _import(bench, _definitions(count))
    with bench.watched():
        time.sleep(SAMPLING_S)


def _close_owner(bench: Bench, count: int) -> None:
    with _connect(bench) as client:
        for _ in range(count):
            client.call(commands.Queue.Declare(exclusive=True), commands.Queue.DeclareOk)
        with bench.watched():
            client.call(commands.Connection.Close(200, "done", 0, 0), commands.Connection.CloseOk, 0)


# Many messages


def _fill(
    bench: Bench, count: int, arguments: FieldTable | None = None, shape: Shape = PERSISTENT, queues: int = 1
) -> None:
    load = pairs("job", (shape,), queues, arguments)
    with _connect(bench) as client:
        for queue in (*load.queues, Queue(DEAD)):
            declare_queue(client, queue, "")
    load = replace(load, consumers=(), copies=0, confirm_window=10_000, publish_limit=max(1, count // queues))
    with Traffic(bench.nodes[0].address, load) as traffic:
        traffic.run(stall_s=PATIENCE_S)
        traffic.finish()


def _hold_all(client: Client, count: int) -> None:
    """Takes that many deliveries, and settles none. Decoding them would take longer than any job."""
    tag = "perf.holder"
    client.call(commands.Basic.Consume(queue=QUEUE, consumer_tag=tag), commands.Basic.ConsumeOk)
    client.skip_past(tag.encode() + count.to_bytes(8))
    client.send(frame.marshal(commands.Basic.Cancel(tag), CHANNEL))
    client.skip_past(frame.marshal(commands.Basic.CancelOk(tag), CHANNEL))


def _nack_all(bench: Bench, count: int, arguments: FieldTable, requeue: bool) -> None:
    _fill(bench, count, arguments)
    with _connect(bench) as client:
        _hold_all(client, count)
        with bench.watched():
            client.send(frame.marshal(commands.Basic.Nack(count, True, requeue), CHANNEL))
            _await_depth(client, QUEUE if requeue else DEAD, count)


def _close_holder(bench: Bench, count: int) -> None:
    _fill(bench, count)
    with _connect(bench) as holder, _connect(bench) as client:
        _hold_all(holder, count)
        with bench.watched():
            holder.call(commands.Connection.Close(200, "done", 0, 0), commands.Connection.CloseOk, 0)
            _await_depth(client, QUEUE, count)


def _ack_at_random(bench: Bench, count: int) -> None:
    _fill(bench, count)
    tags = random.Random(0).sample(range(1, count + 1), count)
    acks = b"".join(_ACK.pack(1, CHANNEL, 13, 60, 80, tag, 0, 0xCE) for tag in tags)
    with _connect(bench) as client:
        _hold_all(client, count)
        with bench.watched():
            client.send(acks)
            client.call(commands.Basic.Recover(requeue=True), commands.Basic.RecoverOk)
            _await_depth(client, QUEUE, 0)


def _restart_with_keys(bench: Bench, count: int) -> None:
    shape = replace(PERSISTENT, headers={"x-deduplication-header": OWN_ID})
    _fill(bench, count, {"x-message-deduplication": True}, shape)
    bench.nodes[0].stop()
    with bench.watched(starting=bench.nodes[0]), _connect(bench) as client:
        client.call(commands.Confirm.Select(), commands.Confirm.SelectOk)
        client.exchange(message(QUEUE, persistent=True), commands.Basic.Ack)
        _await_depth(client, QUEUE, count + 1)


def _empty(bench: Bench, count: int, method: str, path: str) -> None:
    _fill(bench, count)
    with bench.watched():
        bench.nodes[0].request(method, path)


def _limit(bench: Bench, count: int, definition: dict[str, Any]) -> None:
    _fill(bench, count)
    with _connect(bench) as client, bench.watched():
        _set_policy(bench, r"^perf\.job", definition)
        _await_depth(client, QUEUE, min(count, definition.get("max-length", 0)))
        _await_depth(client, DEAD, count if "dead-letter-exchange" in definition else 0)


def _page_out(bench: Bench, count: int) -> None:
    _fill(bench, count, shape=Shape(100), queues=50)
    node = bench.nodes[0]
    # Paging begins at half of the watermark, and the alarm would block the bystanders.
    watermark = int(1.25 * node.pss_bytes())
    disk_before = node.disk_bytes()
    with bench.watched():
        node.control("set_vm_memory_high_watermark", "absolute", str(watermark))
        _until(lambda: node.disk_bytes() > disk_before + 50 * count, "half was not paged out")


# Clusters


def _await_in_sync(bench: Bench) -> None:
    bench.nodes[0].control("await_online_quorum_plus_one", "--timeout", str(PATIENCE_S))


def _mirror(bench: Bench, count: int, *, messages: bool) -> None:
    _fill(bench, count) if messages else _import(bench, _definitions(count))
    with bench.watched():
        _set_policy(bench, r"^perf\.job", {"ha-mode": "all"})
        _await_in_sync(bench)


def _restart_other_node(bench: Bench, count: int) -> None:
    _import(bench, _definitions(count, arguments=QUORUM))
    _await_in_sync(bench)
    bench.nodes[0].control("rebalance")
    with bench.watched():
        bench.nodes[-1].control("stop_app")
        bench.nodes[-1].control("start_app")
        _await_in_sync(bench)


@dataclass(frozen=True)
class Job:
    run: Callable[[Bench, int], None]
    count: int
    nodes: int = 1


def _command(*arguments: str) -> Callable[[Bench, int], None]:
    return lambda bench, count: _run_command(bench, count, *arguments)


MILLION = 1_000_000
_TO_DEAD = {"dead-letter-exchange": "", "dead-letter-routing-key": DEAD}
_TO_DEAD_ARGUMENTS: FieldTable = {f"x-{key}": value for key, value in _TO_DEAD.items()}

JOBS = {
    "policy-all": Job(partial(_change_policy, pattern=r"^perf\."), 10_000),
    "policy-none": Job(partial(_change_policy, pattern="^nothing"), 10_000),
    "import": Job(_import_queues, 50_000),
    "export": Job(_command("export_definitions", "-"), 50_000),
    "list": Job(_command("list_queues"), 50_000),
    "list-http": Job(partial(_request, method="GET", path="queues"), 10_000),
    "statistics": Job(_sample, 50_000),
    "delete-vhost": Job(partial(_request, method="DELETE", path="vhosts/big"), 50_000),
    "delete-exchange": Job(partial(_request, method="DELETE", path="exchanges/big/perf"), 50_000),
    "close-owner": Job(_close_owner, 10_000),
    "requeue": Job(partial(_nack_all, arguments=QUORUM, requeue=True), MILLION),
    "reject": Job(partial(_nack_all, arguments=_TO_DEAD_ARGUMENTS, requeue=False), MILLION),
    "close-holder": Job(_close_holder, MILLION),
    "random-acks": Job(_ack_at_random, 300_000),
    "restart-keys": Job(_restart_with_keys, MILLION),
    "purge": Job(partial(_empty, method="DELETE", path=f"queues/%2F/{QUEUE}/contents"), MILLION),
    "delete": Job(partial(_empty, method="DELETE", path=f"queues/%2F/{QUEUE}"), MILLION),
    "expire": Job(partial(_limit, definition={"message-ttl": 1}), MILLION),
    "dead-letter": Job(partial(_limit, definition={"message-ttl": 1} | _TO_DEAD), MILLION),
    "shorten": Job(partial(_limit, definition={"max-length": 10}), MILLION),
    "page-out": Job(_page_out, MILLION),
    "mirror-queues": Job(partial(_mirror, messages=False), 5000, nodes=3),
    "mirror-backlog": Job(partial(_mirror, messages=True), MILLION, nodes=3),
    "restart-member": Job(_restart_other_node, 5000, nodes=3),
}
