"""Every request that is sent to etcd.

The gateway ignores a field that it does not know, so a misspelt comparison would be a blind write.
Nothing outside this module names a field, and its tests run each request against a real etcd.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

# etcd's own limits on one request. Each branch of a nested transaction counts against what is left.
OPERATIONS_MAX: Final = 128
REQUEST_SIZE_MAX: Final = 1536 * 1024

Body = dict[str, Any]  # msgspec writes bytes as base64, as the gateway wants them.


class Call(NamedTuple):
    path: str
    body: Body
    repeatable: bool = True  # Sending it twice does no harm.
    needs_leader: bool = True


class Compare(NamedTuple):
    body: Body


class Operation(NamedTuple):
    body: Body


def _span(prefix: str) -> Body:
    start = prefix.encode()
    return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}  # UTF-8 has no 0xFF.


def unchanged(key: str, revision: int) -> Compare:
    """The key was last written at `revision`. With 0: it does not exist."""
    return Compare({"key": key.encode(), "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)})


def absent(key: str) -> Compare:
    return unchanged(key, 0)


def present(key: str) -> Compare:
    return written_since(key, 1)


def written_since(key: str, revision: int) -> Compare:
    """The key was last written at `revision` or later."""
    return Compare(
        {"key": key.encode(), "target": "MOD", "result": "GREATER", "mod_revision": str(revision - 1)}
    )


def none_written_after(prefix: str, revision: int) -> Compare:
    """Says nothing of keys that were deleted."""
    return Compare(_span(prefix) | {"target": "MOD", "result": "LESS", "mod_revision": str(revision + 1)})


def read(key: str) -> Operation:
    return Operation({"request_range": {"key": key.encode()}})


def put(key: str, value: bytes, lease: int = 0) -> Operation:
    return Operation({"request_put": {"key": key.encode(), "value": value, "lease": str(lease)}})


def delete(key: str) -> Operation:
    return Operation({"request_delete_range": {"key": key.encode()}})


def delete_prefix(prefix: str) -> Operation:
    return Operation({"request_delete_range": _span(prefix)})


def nested(when: Sequence[Compare], then: Sequence[Operation]) -> Operation:
    """Its comparisons see the keys as they were before the outermost transaction."""
    return Operation({"request_txn": transaction(when, then).body})


def transaction(when: Sequence[Compare], then: Sequence[Operation]) -> Call:
    parts: dict[str, Sequence[Compare | Operation]] = {"compare": when, "success": then}
    return Call("kv/txn", {name: [one.body for one in part] for name, part in parts.items()}, False)


def get(key: str) -> Call:
    return Call("kv/range", {"key": key.encode()})


def page(prefix: str, after: str | None, revision: int, limit: int) -> Call:
    """Revision 0 is the newest."""
    start = {} if after is None else {"key": after.encode() + b"\0"}
    return Call("kv/range", _span(prefix) | start | {"revision": str(revision), "limit": str(limit)})


def watch(prefix: str, first_revision: int) -> Call:
    return Call("watch", {"create_request": _span(prefix) | {"start_revision": str(first_revision)}})


def compact(revision: int) -> Call:
    return Call("kv/compaction", {"revision": str(revision), "physical": True})


def grant_lease(ttl_s: int) -> Call:
    return Call("lease/grant", {"TTL": str(ttl_s)})


def renew_lease(lease: int) -> Call:
    return Call("lease/keepalive", {"ID": str(lease)})


def revoke_lease(lease: int) -> Call:
    return Call("kv/lease/revoke", {"ID": str(lease)})


def list_members() -> Call:
    return Call("cluster/member/list", {})


def add_learner(peer_url: str) -> Call:
    return Call("cluster/member/add", {"peerURLs": [peer_url], "isLearner": True}, False)


def promote_member(member: int) -> Call:
    return Call("cluster/member/promote", {"ID": str(member)}, False)


def move_member(member: int, peer_url: str) -> Call:
    return Call("cluster/member/update", {"ID": str(member), "peerURLs": [peer_url]})


def remove_member(member: int) -> Call:
    return Call("cluster/member/remove", {"ID": str(member)}, False)


def transfer_leadership(member: int) -> Call:
    return Call("maintenance/transfer-leadership", {"targetID": str(member)})


def status() -> Call:
    return Call("maintenance/status", {}, needs_leader=False)


def defragment() -> Call:
    return Call("maintenance/defragment", {}, needs_leader=False)


def list_alarms() -> Call:
    return Call("maintenance/alarm", {"action": "GET"})


def clear_space_alarm(member: int) -> Call:
    return Call("maintenance/alarm", {"action": "DEACTIVATE", "memberID": str(member), "alarm": "NOSPACE"})
