"""Calls etcd through whichever of its members answers.

A call tries each endpoint once, and raises Unavailable if none served it. A write is never sent twice.
"""

import contextlib
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Final, NamedTuple, NoReturn, TypeVar

import trio

from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.answers import Answer, Entry, Event, Member, NotTaken, Outcome, Snapshot
from broker.cluster.etcd.connection import Connection
from broker.cluster.etcd.errors import Compacted, EtcdError, Foreign, Refused, Superseded, Unavailable
from broker.cluster.etcd.requests import Call, Compare, Operation

T = TypeVar("T")
Transact = Callable[[Call], Awaitable[Outcome]]

CONNECT_S: Final = 2.0
ANSWER_S: Final = 5.0
RENEW_S: Final = 1.5  # Short, so that a frozen member does not cost its clients their leases.
SUSPECT_S: Final = 0.9  # A caller that gives up after this long has found a slow member.
RETRY_S: Final = 0.01
RETRY_MAX_S: Final = 0.5
PROBE_S: Final = 3.0
PAGE_SIZE: Final = 2000
IDLE_CONNECTIONS_MAX: Final = 8
_LEADER_CHANGED: Final = "leader changed"  # etcd's words. The member that says so is well.


class Guard(NamedTuple):
    """Each new connection reads `key` first. `check` raises Foreign unless the value is the right one."""

    key: str
    check: Callable[[bytes | None], None]


class Etcd:
    def __init__(
        self,
        endpoints: Sequence[str],
        tls: ssl.SSLContext | None = None,
        guard: Guard | None = None,
        verify: Callable[[Transact], Awaitable[None]] | None = None,
    ) -> None:
        self._endpoints = list(endpoints)  # The one in use is first.
        self.tls, self.guard = tls, guard
        self._verify = verify  # Given each new connection after the guard. It too may raise Foreign.
        self.renew_tls: Callable[[], None] = lambda: None  # Before each new connection.
        self._idle: list[Connection] = []  # To the one in use.
        self._watches: set[trio.CancelScope] = set()
        self._exchanges: set[trio.CancelScope] = set()
        self.term = 0  # Raft's, as of the last answer.

    @property
    def endpoints(self) -> list[str]:
        return list(self._endpoints)

    def use(self, endpoints: Sequence[str]) -> None:
        """The first is preferred."""
        before, self._endpoints = self._endpoints, list(endpoints)
        if before[:1] != self._endpoints[:1]:
            self.disconnect()

    def disconnect(self) -> None:
        """Later calls and running watches connect anew."""
        while self._idle:
            self._idle.pop().close()
        for watch in self._watches:
            watch.cancel()

    def abandon_calls(self) -> None:
        """After an election. What a member had passed on to the dead leader would never be answered."""
        for exchange in self._exchanges:
            exchange.cancel()

    # Keys

    async def get(self, key: str) -> Entry | None:
        return next(iter((await self.call(requests.get(key), answers.Page)).entries), None)

    async def range(self, prefix: str, page_size: int = PAGE_SIZE) -> Snapshot:
        """Every key under `prefix`, as it was at one revision."""
        while True:
            page = await self.call(requests.page(prefix, None, 0, page_size), answers.Page)
            revision, entries = page.revision, page.entries
            with contextlib.suppress(Compacted):
                while page.more:
                    call = requests.page(prefix, entries[-1].key, revision, page_size)
                    page = await self.call(call, answers.Page)
                    entries += page.entries
                return Snapshot(revision, entries)

    async def transact(self, when: Sequence[Compare], then: Sequence[Operation]) -> Outcome:
        return await self.submit(requests.transaction(when, then))

    async def submit(self, transaction: Call) -> Outcome:
        return await self.call(transaction, Outcome)

    async def watch(
        self, prefix: str, revision: int, on_events: Callable[[list[Event]], Awaitable[None]]
    ) -> NoReturn:
        """Gives every change after `revision` once and in order, and never part of a transaction.

        It outlasts any outage, and ends only with Compacted or with what `on_events` raises.
        """
        send, receive = trio.open_memory_channel[list[Event] | Compacted](0)
        try:
            # Reading has its own task, so that a change of member never cancels `on_events`.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_reading, prefix, revision, send)
                nursery.start_soon(self._keep_probing, prefix)
                while not isinstance(found := await receive.receive(), Compacted):
                    await on_events(found)
                raise found
        except BaseExceptionGroup as group:
            error = min(group.exceptions, key=lambda one: isinstance(one, trio.Cancelled))
            raise error from error.__cause__
        raise AssertionError

    async def follow(
        self,
        prefix: str,
        on_snapshot: Callable[[Snapshot], Awaitable[None]],
        on_events: Callable[[list[Event]], Awaitable[None]],
    ) -> NoReturn:
        """A snapshot and then the changes, with a new snapshot if changes were compacted away."""
        while True:
            try:
                snapshot = await self.range(prefix)
            except EtcdError:
                await trio.sleep(RETRY_MAX_S)
                continue
            await on_snapshot(snapshot)
            with contextlib.suppress(Compacted):
                await self.watch(prefix, snapshot.revision, on_events)

    async def _keep_reading(
        self, prefix: str, seen: int, send: trio.MemorySendChannel[list[Event] | Compacted]
    ) -> None:
        pause_s = RETRY_S

        async def read(connection: Connection) -> None:
            nonlocal seen, pause_s
            # From the last revision seen, not the next: 3.4 loses a delete at the compaction revision.
            await connection.begin(requests.watch(prefix, max(seen, 1)))
            while True:
                answer = answers.decode_streamed(await connection.read_line(), answers.Events)
                pause_s = RETRY_S
                if answer.compact_revision:
                    await send.send(Compacted(f"revision {seen} has been compacted"))
                if answer.canceled:
                    return
                if events := [event for event in answer.events if event.entry.revision > seen]:
                    await send.send(events)
                    seen = events[-1].entry.revision

        while True:
            for url in self._endpoints[:1]:
                with trio.CancelScope() as scope:
                    self._watches.add(scope)
                    try:
                        with contextlib.closing(await self._connect(url)) as connection:
                            await read(connection)
                    except EtcdError:
                        self._pass_over(url)
                    finally:
                        self._watches.remove(scope)
            await trio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_MAX_S)

    async def _keep_probing(self, key: str) -> None:
        """A frozen member's watch is only silent. A call that fails there moves the watch too."""
        while True:
            await trio.sleep(PROBE_S)
            with contextlib.suppress(EtcdError):
                await self.call(requests.get(key), Answer, CONNECT_S)

    # Leases

    async def grant_lease(self, ttl_s: int) -> int:
        return (await self.call(requests.grant_lease(ttl_s), answers.Lease)).id

    async def renew_lease(self, lease: int) -> bool:
        """False if it has expired."""
        renewed = await self._call(
            requests.renew_lease(lease), lambda data: answers.decode_streamed(data, answers.Lease), RENEW_S
        )
        return renewed.ttl_s > 0

    async def revoke_lease(self, lease: int) -> None:
        try:
            await self.call(requests.revoke_lease(lease), Answer)
        except Refused as error:
            if "not found" not in str(error):
                raise

    # Members

    async def members(self) -> list[Member]:
        # 3.4 lists them from memory. After a read, this member has applied every change.
        await self.get("/")
        return (await self.call(requests.list_members(), answers.Members)).members

    # Calling

    async def call(self, call: Call, kind: type[T], timeout_s: float = ANSWER_S) -> T:
        answer = await self._call(call, lambda data: answers.decode(data, kind), timeout_s)
        if isinstance(answer, Answer):
            self.term = answer.header.raft_term
        return answer

    async def _call(self, call: Call, decode: Callable[[bytes], T], timeout_s: float) -> T:
        causes, foreign = [], []
        for url in self.endpoints:
            began = trio.current_time()
            try:
                return decode(await self._exchange(url, call, timeout_s))
            except Unavailable as error:
                if _LEADER_CHANGED not in str(error):
                    self._pass_over(url)
                causes.append(f"{url}: {error}")
                if isinstance(error, Foreign):
                    foreign.append(error)
                elif not (call.repeatable or isinstance(error, NotTaken)):
                    break
            except trio.Cancelled:
                if trio.current_time() - began > SUSPECT_S:
                    self._pass_over(url)
                raise
        else:
            for refusal in foreign:
                if isinstance(refusal, Superseded) or len(foreign) == len(causes):
                    raise refusal
        raise Unavailable(f"no majority of etcd answers ({'; '.join(causes) or 'no member is known'})")

    async def _exchange(self, url: str, call: Call, timeout_s: float) -> bytes:
        connection = self._take_idle(url) or await self._connect(url)
        self._exchanges.add(exchange := trio.CancelScope())
        try:
            with trio.move_on_after(timeout_s):
                with exchange:
                    return await connection.exchange(call)
                raise Unavailable(_LEADER_CHANGED)
            raise Unavailable(f"no answer within {timeout_s:g} s")
        finally:
            self._exchanges.remove(exchange)
            is_wanted = [url] == self._endpoints[:1] and len(self._idle) < IDLE_CONNECTIONS_MAX
            if is_wanted and connection.is_reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def _take_idle(self, url: str) -> Connection | None:
        while self._idle and [url] == self._endpoints[:1]:
            if (connection := self._idle.pop()).is_reusable:
                return connection
            connection.close()
        return None

    async def _connect(self, url: str) -> Connection:
        self.renew_tls()
        with trio.move_on_after(CONNECT_S), contextlib.ExitStack() as on_failure:
            connection = await Connection.open(url, self.tls)
            on_failure.callback(connection.close)
            if self.guard:
                page = await _ask_first(connection, answers.Page, requests.get(self.guard.key))
                self.guard.check(page.entries[0].value if page.entries else None)
            if self._verify:
                await self._verify(partial(_ask_first, connection, Outcome))
            on_failure.pop_all()
            return connection
        raise NotTaken(f"no answer within {CONNECT_S:g} s")

    def _pass_over(self, url: str) -> None:
        if [url] == self._endpoints[:1]:
            self.use([*self._endpoints[1:], url])


async def _ask_first(connection: Connection, kind: type[T], call: Call) -> T:
    """Ahead of the caller's own request, which a failure here leaves unsent."""
    try:
        return answers.decode(await connection.exchange(call), kind)
    except EtcdError as error:
        raise NotTaken(str(error)) from None
