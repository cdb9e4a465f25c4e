"""How definitions, queue states and signs of life are written in etcd."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import msgspec
from msgspec.structs import replace

from broker.amqp.errors import PreconditionFailed
from broker.calls.queue_states import QueueState
from broker.cluster import keys
from broker.cluster.etcd import requests
from broker.cluster.etcd.answers import Entry
from broker.cluster.etcd.requests import Operation
from broker.definitions.records import Binding, Change, Queue, Record, User, Vhost

# Every change of definitions compares and rewrites this key, so they have one order on all nodes.
HEAD: Final = keys.ROOT + "head"
BOOTS: Final = keys.ROOT + "boots"  # The last boot number given out.
STOPPED: Final = keys.ROOT + "stopped/"  # And the id of a node whose application stopped cleanly.
# A change too large for one transaction waits here in numbered parts. No other is made meanwhile.
STAGED: Final = keys.ROOT + "staged/"
COMMITTED: Final = STAGED + "committed"  # All parts are there, and whoever finds them must apply them.

# etcd counts a nested transaction's operations against what its parent leaves of the limit.
_NESTED_OPERATIONS: Final = requests.OPERATIONS_MAX // 2
WRITES_MAX: Final = 32 * _NESTED_OPERATIONS
WRITES_SIZE_MAX: Final = requests.REQUEST_SIZE_MAX * 7 // 8
_WRITE_OVERHEAD: Final = 16

_record_decoder: Final = msgspec.msgpack.Decoder(Record)
_state_decoder: Final = msgspec.json.Decoder(QueueState)


class Live(msgspec.Struct, frozen=True):
    boot: int
    workers: int
    alarms: tuple[str, ...] = ()
    draining: bool = False
    began_alone: bool = False  # This run began on a single node, which then founded the cluster.


def decode_live(value: bytes) -> Live:
    return msgspec.json.decode(value, type=Live)


def record_key(record: Record) -> str:
    """A digest, since a binding's arguments are part of its identity and can be long."""
    digest = hashlib.sha256(msgspec.msgpack.encode(record.key)).hexdigest()[:32]
    return f"{keys.DEFINITIONS}{record.key[0]!s}/{digest}"


def decode_record(value: bytes) -> Record:
    record: Record = _record_decoder.decode(value)
    return record


def rank(record: Record) -> int:
    """A record refers only to those of a lower rank."""
    return 0 if isinstance(record, Vhost | User) else 2 if isinstance(record, Binding) else 1


def state_key(queue_id: int) -> str:
    return f"{keys.STATES}{queue_id}"


def decode_state(entry: Entry) -> QueueState:
    return replace(_state_decoder.decode(entry.value), revision=entry.revision)


def encode_state(state: QueueState) -> bytes:
    return msgspec.json.encode(replace(state, revision=0))


class Step(NamedTuple):
    """One change as writes that must share a transaction. A value of None deletes."""

    writes: dict[str, bytes | None]

    @property
    def size(self) -> int:
        return sum(len(key) + len(value or b"") + _WRITE_OVERHEAD for key, value in self.writes.items())


def step_for(change: Change, state: QueueState | None = None) -> Step:
    """A new queue needs its `state`."""
    record, writes = change.record, dict[str, bytes | None]()
    if isinstance(record, Queue):
        # A client's connection lives in one worker. Other queues' workers follow from their ids.
        record = record if record.exclusive_to else replace(record, owner=None)
        if state or change.removed:
            writes[state_key(record.id)] = encode_state(state) if state else None
    writes[record_key(record)] = None if change.removed else msgspec.msgpack.encode(record)
    step = Step(writes)
    if step.size > WRITES_SIZE_MAX:
        raise PreconditionFailed(
            f"a {record.key[0]!s} of {step.size} bytes is too large for a cluster; "
            f"the limit is {WRITES_SIZE_MAX}"
        )
    return step


class Transaction:
    """Steps that etcd takes at once: few and small enough, with no key twice."""

    def __init__(self, writes: Mapping[str, bytes | None] = {}) -> None:
        self.writes = dict(writes)
        self.token = secrets.token_hex(8).encode()  # Shows in the watch that this one was applied.
        self._size = 0

    def try_add(self, steps: Sequence[Step]) -> bool:
        """All or none."""
        writes = {key: value for step in steps for key, value in step.writes.items()}
        size = self._size + sum(step.size for step in steps)
        if (
            len(writes) < sum(len(step.writes) for step in steps)
            or len(self.writes) + len(writes) > WRITES_MAX
            or size > WRITES_SIZE_MAX
            or any(key in self.writes for key in writes)
        ):
            return False
        self.writes.update(writes)
        self._size = size
        return True

    def operations(self) -> list[Operation]:
        flat = [
            requests.delete(key) if value is None else requests.put(key, value)
            for key, value in self.writes.items()
        ]
        starts = range(0, len(flat), _NESTED_OPERATIONS)
        nested = [requests.nested([], flat[start : start + _NESTED_OPERATIONS]) for start in starts]
        return [*nested, requests.put(HEAD, self.token)]


def transactions(steps: Iterable[Step]) -> Iterator[Transaction]:
    transaction = Transaction()
    for step in steps:
        if not transaction.try_add([step]):
            yield transaction
            transaction = Transaction()
            transaction.try_add([step])
    if transaction.writes:
        yield transaction


def in_stages(parts: Sequence[Transaction]) -> tuple[list[Transaction], list[Transaction]]:
    """Those up to the one that commits the change, and those that then apply it."""
    staged = {f"{STAGED}{number:09}": msgspec.msgpack.encode(one.writes) for number, one in enumerate(parts)}
    staged[COMMITTED] = b""
    return [Transaction({key: value}) for key, value in staged.items()], finishing(staged)


def finishing(staged: Mapping[str, bytes]) -> list[Transaction]:
    """Applies what is left of a staged change if it was committed, and drops it if not."""
    if COMMITTED not in staged:
        return list(transactions(Step({key: None}) for key in staged))
    parts = sorted(staged.keys() - {COMMITTED})
    applying = [Transaction(msgspec.msgpack.decode(staged[key]) | {key: None}) for key in parts]
    return [*applying, Transaction({COMMITTED: None})]


def unbinding_first(changes: list[Change]) -> list[Change]:
    """So that no binding is without an end between the transactions of one change."""
    made = {change.record for change in changes if isinstance(change.record, Binding) and not change.removed}
    return sorted(
        changes,
        key=lambda one: not (one.removed and isinstance(one.record, Binding) and one.record not in made),
    )
