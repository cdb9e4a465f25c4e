"""What etcd answers. The gateway leaves out whatever is false, zero or empty."""

from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import field

from broker.cluster.etcd.errors import Compacted, EtcdError, Full, Refused, Unavailable

T = TypeVar("T")
# gRPC's codes for cancelled, deadline exceeded, internal and unavailable.
_UNDECIDED_CODES = (1, 4, 13, 14)
# Code 2 is "unknown": it covers both of these kinds, so the text decides.
_UNDECIDED_WORDS = ("timed out", "deadline", "canceled", "stopped", "leader changed", "dropped")
_NOT_TAKEN_WORDS = ("no leader", "not supported for learner", "not capable", "too many requests")


class NotTaken(Unavailable):
    """This member did not act on the request, so another may be asked."""


class Header(msgspec.Struct, frozen=True, gc=False):
    revision: int = 0
    member_id: int = 0
    cluster_id: int = 0
    raft_term: int = 0


class Answer(msgspec.Struct, frozen=True):
    header: Header = Header()

    @property
    def revision(self) -> int:
        return self.header.revision


class Entry(msgspec.Struct, frozen=True, gc=False):
    raw_key: bytes = field(name="key")
    value: bytes = b""
    revision: int = field(default=0, name="mod_revision")
    lease: int = 0

    @property
    def key(self) -> str:
        return self.raw_key.decode()


class Snapshot(NamedTuple):
    revision: int
    entries: list[Entry]  # In the order of their keys.


class Page(Answer, frozen=True):
    entries: list[Entry] = field(default_factory=list, name="kvs")
    more: bool = False


class Response(msgspec.Struct, frozen=True):
    nested: "Outcome | None" = field(default=None, name="response_txn")


class Outcome(Answer, frozen=True):
    """Only the outermost has a revision."""

    succeeded: bool = False
    responses: list[Response] = []  # One for each operation, if it succeeded.


class Event(msgspec.Struct, frozen=True, gc=False):
    entry: Entry = field(name="kv")  # Of a deletion: the key, and the revision that deleted it.
    type: str = "PUT"

    @property
    def deleted(self) -> bool:
        return self.type == "DELETE"


class Events(Answer, frozen=True):
    events: list[Event] = []
    canceled: bool = False
    compact_revision: int = 0


class Lease(Answer, frozen=True):
    id: int = field(default=0, name="ID")
    ttl_s: int = field(default=0, name="TTL")


class Member(msgspec.Struct, frozen=True):
    id: int = field(name="ID")
    name: str = ""  # Empty until it has started.
    peer_urls: list[str] = field(default_factory=list, name="peerURLs")
    is_learner: bool = field(default=False, name="isLearner")


class Members(Answer, frozen=True):
    members: list[Member] = []


class Status(Answer, frozen=True):
    version: str = ""
    leader: int = 0
    term: int = field(default=0, name="raftTerm")
    index: int = field(default=0, name="raftIndex")
    size_bytes: int = field(default=0, name="dbSize")


class Alarm(msgspec.Struct, frozen=True):
    member: int = field(default=0, name="memberID")
    alarm: str = ""


class Alarms(Answer, frozen=True):
    alarms: list[Alarm] = []


class Streamed(msgspec.Struct, Generic[T]):
    result: T | None = None
    error: Any = None


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # 64-bit numbers come as strings.
    except msgspec.MsgspecError as error:
        raise Unavailable(f"its answer is not etcd's: {error}") from None


def decode_streamed(line: bytes, kind: type[T]) -> T:
    message = decode(line, Streamed[kind])  # type: ignore[valid-type]
    if message.result is None:
        raise failure(line)
    return message.result


def failure(body: bytes) -> EtcdError:
    try:
        found = msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.MsgspecError:
        return Unavailable(f"its answer is not etcd's: {body[:80]!r}")
    if isinstance(found.get("error"), dict):
        found = found["error"]
    text = str(found.get("message") or found.get("error")).removeprefix("etcdserver: ")
    if any(words in text for words in _NOT_TAKEN_WORDS):
        return NotTaken(text)
    if "has been compacted" in text:
        return Compacted(text)
    if "space exceeded" in text:
        return Full(text)
    code = found.get("code", found.get("grpc_code"))
    is_undecided = code in _UNDECIDED_CODES or any(words in text for words in _UNDECIDED_WORDS)
    return Unavailable(text) if is_undecided and "unhealthy cluster" not in text else Refused(text)
