"""What an import is to do, as far as the files alone say."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

import msgspec

from broker.amqp.errors import PreconditionFailed
from broker.config.errors import printable, quoted, suggestion
from broker.definitions import documents, policies
from broker.definitions.documents import SECTIONS, Document, Entry, ParameterEntry, PolicyEntry, VhostEntry

LINES_MAX: Final = 500  # Of problems, and of warnings.
STEP_ENTRIES: Final = 200
WHOLE_ENTRIES_MAX: Final = 1000
_ENTRY_SIZE: Final = 512  # A larger one counts as several.
_UNKNOWN_FIELDS_MAX: Final = 64  # That are looked at in an entry.
_NEAR: Final = 0.8
_OF_ONE_VHOST: Final = ("metadata", "limits")  # Beside the sections, in the export of a vhost.


class Item(msgspec.Struct, gc=False):
    document: Document
    section: str
    position: int
    given: msgspec.Raw
    entry: Entry | None = None  # None if it cannot be read.
    faults: Sequence[str] = ()

    def fields(self) -> dict[str, Any]:
        """Without those that are null, which counts as absent."""
        found = msgspec.json.decode(self.given, type=dict[str, Any])
        return {name: value for name, value in found.items() if value is not None or name == "value"}

    @property
    def weight(self) -> int:
        return 1 + len(self.given) // _ENTRY_SIZE

    @property
    def place(self) -> str:
        try:
            name = next(filter(None, map(self.fields().get, ("name", "user", "destination"))), None)
        except (msgspec.MsgspecError, RecursionError):
            name = None
        place = f"{self.section}[{self.position}]" + (f" '{str(name)[:255]}'" if name else "")
        return _within(self.document, place)


def _within(document: Document, text: str) -> str:
    return f"{document.name}: {text}" if document.name else text


@functools.lru_cache(maxsize=256)
def _field_hint(name: str, absent: frozenset[str]) -> str:
    return suggestion(name, absent, _NEAR)


class Lines:
    """Problems or warnings, a line each."""

    def __init__(self, first: Iterable[str] = ()) -> None:
        self._lines: dict[str, None] = {}
        self._more = 0
        for line in first:
            self.add(line)

    def add(self, line: str) -> None:
        if len(self._lines) < LINES_MAX:
            self._lines[printable(line)] = None
        else:
            self._more += 1

    def all(self) -> list[str]:
        return [*self._lines, *([f"and {self._more} more"] if self._more else [])]

    def raise_any(self) -> None:
        if self._lines:
            raise PreconditionFailed("\n".join(self.all()))


class Plan:
    """With `vhost`, only what lies within a vhost is taken, and all goes into that one."""

    def __init__(
        self, parsed: Sequence[Document], vhost: str | None, *, operator_policies_fixed: bool = False
    ) -> None:
        self.documents, self.vhost = parsed, vhost
        self.operator_policies_fixed = operator_policies_fixed
        self.items: list[Item] = []
        self.problems: list[str] = []  # Of the files as such. An item has its own.
        self.warnings: list[str] = []
        self.limited: set[str] = set()  # The vhosts whose limits are replaced.
        self.weight = 0
        self._misspelt: Counter[tuple[str, str, str]] = Counter()

    def read(self) -> Iterator[None]:
        """Yields after each entry, so that the caller can let others in."""
        for document in self.documents:
            self._check_sections(document)
        for section, kind in SECTIONS.items():
            for document in self.documents:
                for position, given in enumerate(self._section(document, section)):
                    self._add(Item(document, section, position, given), kind)
                    yield
        for (section, name, hint), count in self._misspelt.items():
            self.warnings.append(f"the field {quoted(name)} is ignored, in {count} of the {section}{hint}")

    def _check_sections(self, document: Document) -> None:
        problems = []
        for name, part in itertools.islice(document.parts.items(), LINES_MAX):
            is_remark = memoryview(part)[0] not in b"[{" or not name.lstrip()[:1].isalpha()
            if not is_remark and name not in (*SECTIONS, *_OF_ONE_VHOST):
                hint = suggestion(name, SECTIONS, _NEAR)
                if hint:
                    problems.append(f"there is no section {quoted(name)}{hint}")
                else:
                    self.warnings.append(_within(document, f"the section {quoted(name)} is not imported"))
        if not problems and SECTIONS.keys().isdisjoint(document.parts):
            problems.append(f"these are no definitions: none of the sections {', '.join(SECTIONS)} is there")
        self.problems += (_within(document, problem) for problem in problems)

    def _section(self, document: Document, section: str) -> list[msgspec.Raw]:
        try:
            part = document.parts.get(section, b"null")
            found: Any = msgspec.json.decode(part, type=list[msgspec.Raw] | dict[str, msgspec.Raw] | None)
        except msgspec.ValidationError:
            found = True
        if found and not isinstance(found, list):
            self.problems.append(_within(document, f"'{section}' must be a list"))
        elif found and self.vhost is not None and not issubclass(SECTIONS[section], documents.InVhost):
            self.warnings.append(_within(document, f"the section '{section}' is not imported into one vhost"))
        elif found:
            return list(found)
        return []

    def _add(self, item: Item, kind: type[Entry]) -> None:
        self.items.append(item)
        self.weight += item.weight
        try:
            fields = item.fields()
        except (msgspec.MsgspecError, RecursionError) as error:
            item.faults = [str(error).replace("`$.", "`")]
            return
        self._note_misspelt(item.section, fields, kind)
        if kind is VhostEntry and isinstance(metadata := fields.get("metadata"), dict):
            self._note_misspelt(item.section, metadata, documents.VhostMetadata)
        if self.vhost is not None:
            fields["vhost"] = self.vhost
        try:
            item.entry = entry = msgspec.convert(fields, kind, strict=False)
        except msgspec.ValidationError:
            item.faults = list(documents.faults(fields, kind))
            return
        if isinstance(entry, ParameterEntry) and entry.component == policies.VHOST_LIMITS:
            self.limited.add(entry.vhost)
        elif isinstance(entry, VhostEntry) and entry.limits:
            self.limited.add(entry.name)

    def _note_misspelt(self, section: str, fields: dict[str, Any], kind: type[Entry]) -> None:
        """Other unknown fields serve people as comments."""
        known = documents.fields_of(kind).keys()
        for name in itertools.islice(fields.keys() - known, _UNKNOWN_FIELDS_MAX):
            if hint := _field_hint(name, frozenset(known - fields.keys())):
                self._misspelt[section, name, hint] += 1

    def steps(self, with_queues: set[str]) -> Iterator[list[Item]]:
        """The items in groups that are quick to commit. `with_queues` names the vhosts that have some now.

        A vhost's policies stay together, since some of them could drop messages that all would not. They come
        before its first queues, whose placement they decide. Queues that hold messages get them last,
        once the targets of their dead letters are there.
        """
        step, weight = list[Item](), 0
        for group in self._groups(with_queues):
            step += group
            weight += sum(item.weight for item in group)
            if weight >= STEP_ENTRIES:
                yield step
                step, weight = [], 0
        yield step

    def _groups(self, with_queues: set[str]) -> Iterator[list[Item]]:
        by_vhost: defaultdict[str, list[Item]] = defaultdict(list)
        end = len(self.items)
        while end and isinstance(self.items[end - 1].entry, PolicyEntry | ParameterEntry):
            end -= 1
        for item in self.items[end:]:
            assert isinstance(item.entry, documents.InVhost)
            by_vhost[item.entry.vhost].append(item)
        early = [vhost for vhost in by_vhost if vhost not in with_queues]
        for item in self.items[:end]:
            while early and item.section == "queues":
                yield by_vhost.pop(early.pop())
            yield [item]
        yield from by_vhost.values()
