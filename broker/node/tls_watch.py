"""In the supervisor: reads the listeners' TLS files, and gives the children each version that loads."""

import logging
import math
import ssl
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Final

import msgspec
import trio

from broker.calls.protocol import Served, UseTls
from broker.calls.samples import TlsStatus
from broker.config import certificates, tls
from broker.config.settings import Settings, SslOptions
from broker.config.tls_files import OptionError, TlsFiles, read_files
from broker.process.errors import StartError
from broker.process.served_tls import AMQP, HTTP

log = logging.getLogger("leveret.node")

CHECK_INTERVAL_S: Final = 5.0
PATIENCE_S: Final = 10.0  # For a file system, and for a child that is busy.
REPEAT_S: Final = 60.0  # A child that is starting has the earlier files, and cannot be called yet.


class ServedCertificate(msgspec.Struct, frozen=True):
    option: str  # certfile or cacertfile
    file: str
    subject: str
    issuer: str
    serial_number: str
    not_before: int  # Unix seconds.
    not_after: int
    pem: str


@dataclass
class Watched:
    protocol: str
    section: str
    options: SslOptions
    trust_store: str | None
    files: TlsFiles
    certificates: list[ServedCertificate]
    problem: str | None = None

    @property
    def status(self) -> Iterator[TlsStatus]:
        """Of cacertfile only the server's own issuers count: a bundle may hold authorities long retired."""
        chain = [one for one in self.certificates if one.option == "certfile"]
        newest = {one.subject: one for one in sorted(self.certificates, key=lambda one: one.not_after)}
        while chain and (issuer := newest.pop(chain[-1].issuer, None)):
            chain.append(issuer)
        for one in sorted(chain, key=lambda one: one.not_after)[:1]:
            yield TlsStatus(self.section, self.problem, one.file, one.subject, one.not_before, one.not_after)


class TlsWatch:
    def __init__(self, settings: Settings, tell_children: Callable[[UseTls], Awaitable[object]]) -> None:
        """Raises StartError."""
        self._tell_children = tell_children
        self._checking = trio.Lock()
        self._repeat_until_s = -math.inf
        self.watched: dict[tuple[str, SslOptions], Watched] = {}
        self.follow(settings)

    @property
    def served(self) -> list[Served]:
        return [Served(one.protocol, one.files) for one in self.watched.values()]

    @property
    def statuses(self) -> list[TlsStatus]:
        return [status for one in self.watched.values() for status in one.status]

    def follow(self, settings: Settings) -> None:
        """Takes up the listeners that plugins bring, and drops those that went. Raises StartError."""
        watched = {}
        for protocol, section, options, trust_store in _listeners(settings):
            if not (one := self.watched.get((protocol, options))) or one.trust_store != trust_store:
                try:
                    files = read_files(options, section, trust_store)
                    one = Watched(protocol, section, options, trust_store, files, _load(files, section))
                except OptionError as error:
                    raise StartError(str(error)) from None
            watched[protocol, options] = one
        self.watched = watched

    async def run(self) -> None:
        while True:
            await trio.sleep(CHECK_INTERVAL_S)
            await self.check()

    async def check(self, *, tell_anyway: bool = False) -> None:
        """Contents are compared, since a renewal may keep a file's time or only turn a link."""
        async with self._checking:
            if any([await _refresh(one) for one in list(self.watched.values())]) or tell_anyway:
                self._repeat_until_s = trio.current_time() + REPEAT_S
            if trio.current_time() < self._repeat_until_s:
                with trio.move_on_after(PATIENCE_S):
                    await self._tell_children(UseTls(self.served))


def _listeners(settings: Settings) -> Iterator[tuple[str, str, SslOptions, str | None]]:
    if settings.ssl_listeners:
        yield AMQP, "ssl_options", settings.ssl_options, settings.trust_store_directory
    for name, plugin in (("management", settings.management), ("prometheus", settings.prometheus)):
        yield from (
            (HTTP, f"{name}.ssl", one.ssl_options, None) for one in plugin.listeners if one.ssl_options
        )


async def _refresh(watched: Watched) -> bool:
    """Returns whether there is something new to serve."""

    def read() -> tuple[TlsFiles, list[ServedCertificate]]:
        files = read_files(watched.options, watched.section, watched.trust_store)
        return files, watched.certificates if files == watched.files else _load(files, watched.section)

    before = watched.files
    try:
        with trio.fail_after(PATIENCE_S):
            watched.files, watched.certificates = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
    except (OptionError, OSError, trio.TooSlowError) as error:
        problem = str(error) or f"{watched.section}: its files take more than {PATIENCE_S:.0f} s to read"
        if problem != watched.problem:
            log.error("The earlier TLS files stay in use: %s", problem)
        watched.problem = problem
        return False
    watched.problem = None
    if watched.files != before:
        log.info("The changed TLS files of %s are in use", watched.section)
    return watched.files != before


def _load(files: TlsFiles, section: str) -> list[ServedCertificate]:
    listed = tls.load_trust_store(tls.server_context(files, section), files)
    if strays := [path for path in files.trust_store or () if path not in listed]:
        log.warning("These files of the trust store hold no certificate in PEM format: %s", ", ".join(strays))
    found = []
    for option, path in (("certfile", files.options.certfile), ("cacertfile", files.options.cacertfile)):
        try:
            found += (
                [_described(option, path, one) for one in certificates.in_pem(files.contents[path])]
                if path
                else []
            )
        except ValueError as error:
            raise OptionError(f"{section}.{option}", f"{path} holds a malformed certificate") from error
    return found


def _described(option: str, path: str, one: certificates.Certificate) -> ServedCertificate:
    start, end = (int(time.timestamp()) for time in one.validity)
    pem = ssl.DER_cert_to_PEM_cert(one.der)
    return ServedCertificate(option, path, one.subject, one.issuer, one.serial_number, start, end, pem)
