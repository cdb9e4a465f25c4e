"""One request to the API: who asks, what they sent, and the way to the node."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response

from broker.config.settings import Management, Settings
from broker.management.answering import Refusal, not_found
from broker.management.api.attempts import Attempts
from broker.management.api.sessions import Sessions
from broker.management.monitor import Monitor, Performer

T = TypeVar("T")
Row = dict[str, Any]

MANAGEMENT: Final = "management"
POLICYMAKER: Final = "policymaker"
MONITORING: Final = "monitoring"
ADMINISTRATOR: Final = "administrator"
BODY_TIMEOUT_S: Final = 120.0
DEPTH_MAX: Final = 100
_EMPTY_BODIES: Final = (b"", b"null", b"undefined")


@dataclass(frozen=True)
class Backend:
    settings: Settings
    management: Management
    node_name: str
    perform: Performer
    monitor: Monitor
    sessions: Sessions
    attempts: Attempts = field(default_factory=Attempts)


class User(msgspec.Struct, frozen=True):
    name: str
    tags: tuple[str, ...]
    vhosts: frozenset[str]  # Those in which it has permissions.
    stamp: str
    loopback_only: bool

    def has(self, tag: str) -> bool:
        higher = (POLICYMAKER, MONITORING) if tag == MANAGEMENT else ()
        return any(one in self.tags for one in (tag, ADMINISTRATOR, *higher))

    def sees(self, vhost: str) -> bool:
        """Its queues, exchanges, bindings and policies."""
        return vhost in self.vhosts or self.has(ADMINISTRATOR)

    def watches(self, vhost: str) -> bool:
        """Its name, totals and limits."""
        return vhost in self.vhosts or self.has(MONITORING)

    def sees_client(self, user: str) -> bool:
        return user == self.name or self.has(MONITORING)


STRANGER: Final = User("", (), frozenset(), "", False)  # Whoever asks an endpoint that needs no login.


def not_theirs() -> Refusal:
    return Refusal(401, "User not authorised to access object")


def converted(value: Any, shape: type[T]) -> T:
    """Leniently, since tools send "true" and "5" as strings."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, str(error).replace("`$.", "`")) from None


async def read_body(request: Request, size_max: int) -> bytes:
    too_large = Refusal(413, f"the body is larger than the limit of {size_max} bytes")
    if int(request.headers.get("content-length", 0)) > size_max:
        raise too_large
    body = bytearray()
    with trio.move_on_after(BODY_TIMEOUT_S):
        async for piece in request.stream():
            body += piece
            if len(body) > size_max:
                raise too_large
        return bytes(body)
    raise Refusal(408, f"the body did not arrive within {BODY_TIMEOUT_S:.0f} s")


def parse_object(body: bytes) -> Row:
    too_deep = Refusal(400, f"the body is nested more than {DEPTH_MAX} deep")
    try:
        text = body.removeprefix(codecs.BOM_UTF8).strip()
        parsed = {} if text in _EMPTY_BODIES else msgspec.json.decode(text, type=Row)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise Refusal(400, f"the body is not a JSON object: {error}") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [parsed]
    for _ in range(DEPTH_MAX):
        items = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        if any(type(item) is int and not -(2**63) <= item < 2**64 for item in items):
            raise Refusal(400, "the body holds a number that does not fit 64 bits")
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return parsed
    raise too_deep


class Call:
    def __init__(self, backend: Backend, request: Request, user: User) -> None:
        self.backend, self.request, self.user = backend, request, user
        self.perform, self.monitor = backend.perform, backend.monitor

    def query(self, shape: type[T]) -> T:
        return converted({name: value for name, value in self.request.query_params.items() if value}, shape)

    async def raw_body(self) -> bytes:
        return await read_body(self.request, self.backend.management.max_body_size)

    async def body(self, shape: type[T]) -> T:
        """A field that is null counts as absent."""
        fields = parse_object(await self.raw_body())
        return converted({name: value for name, value in fields.items() if value is not None}, shape)

    async def perform_as_user(self, operation: str, **arguments: Any) -> Any:
        return await self.perform(operation, user=self.user.name, **arguments)

    def visible(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if self.user.sees(row["vhost"])]


def made(is_new: bool) -> Response:
    return Response(status_code=201 if is_new else 204)


def only(rows: list[Row], **wanted: str) -> Row:
    for row in rows:
        if wanted.items() <= row.items():
            return row
    raise not_found()
