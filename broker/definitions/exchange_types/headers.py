"""Headers exchanges: a binding's arguments are conditions on a message's headers."""

from collections.abc import Hashable, Iterable
from typing import Final

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.definitions import arguments
from broker.definitions.exchange_types.matcher import Matcher, Names, Reads
from broker.definitions.records import Binding
from broker.native.route_names import FIELD, HEADER, Name

MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")
# The letter, the width and whether it is signed.
_INTEGERS: Final = tuple(
    zip("bBsuIilL", (1, 1, 2, 2, 4, 4, 8, 8), (True, False) * 3 + (True, True), strict=True)
)


def _invalid_match_mode(mode: tables.Field) -> str:
    value = arguments.shown(mode.plain)
    if mode.type in "Sx":
        value = f'<<"{value}">>' if value else "<<>>"
    if mode.type == "S":
        return f"Invalid x-match field value {value}; expected all, any, all-with-x, or any-with-x"
    return f"Invalid x-match field type {tables.TYPE_NAMES[mode.type]} (value {value}); expected longstr"


def _comparable(field: tables.Field) -> Hashable:
    """Integers of any width are alike, but 1 is neither true nor 1.0. Void is None."""
    if field.type == "A":
        return tuple(map(_comparable, field.value))
    if field.type == "F":
        return frozenset((name, _comparable(item)) for name, item in field.value.items())
    if field.type == "V":
        return None
    if field.value != field.value:
        return bytes(field.encoded)  # NaN, which a dictionary could never find again.
    value = tables.to_text(field.value) if field.type == "x" else field.value
    return "timestamp" if field.type == "T" else type(value).__name__, value


# A header's name and value. A binding's void value asks only that the header be there.
_Condition = tuple[str, Hashable]


def _encodings(field: tables.Field) -> list[bytes]:
    """Of every string or whole number that is comparable to it."""
    if field.type in "Sx":
        return [letter + field.encoded[1:] for letter in (b"S", b"x")]
    if field.type not in tables.INTEGER_TYPES:
        return []
    return [
        letter.encode() + field.value.to_bytes(width, signed=signed)
        for letter, width, signed in _INTEGERS
        if 0 <= field.value + (signed << 8 * width - 1) < 1 << 8 * width
    ]


def _conditions(binding: Binding) -> tuple[bool, tables.Table]:
    """Whether any one is enough, and those that count."""
    fields = tables.decode(binding.arguments)
    mode = fields.pop("x-match").value if "x-match" in fields else "all"
    with_x = mode.endswith("-with-x")
    return mode.startswith("any"), {n: f for n, f in fields.items() if with_x or not n.startswith("x-")}


class HeadersMatcher(Matcher):
    """Bindings are filed under their conditions, so a message meets only those that it may match."""

    reads = Reads.NAMED_HEADERS

    @classmethod
    def check(cls, binding: Binding) -> None:
        mode = tables.decode(binding.arguments).get("x-match")
        if mode and mode.value not in MATCH_MODES:
            raise PreconditionFailed(_invalid_match_mode(mode))

    @classmethod
    def names(cls, binding: Binding) -> Names:
        any_one, conditions = _conditions(binding)
        named, needed = [], []
        for name, field in conditions.items():
            header = Name(HEADER, tables.to_bytes(name))
            values = [Name(FIELD, tables.short_string(header.text) + value) for value in _encodings(field)]
            named += [header, *values]
            needed.append(values or [header])
        return Names(named, [[name for some in needed for name in some]] if any_one else needed)

    def __init__(self) -> None:
        # With each binding, what else must hold. None files those that match everything.
        self._filed: dict[_Condition | None, dict[Binding, frozenset[_Condition]]] = {}
        self._places: dict[Binding, list[_Condition | None]] = {}

    def add(self, binding: Binding) -> None:
        any_one, conditions = _conditions(binding)
        wanted = [(name, _comparable(field)) for name, field in conditions.items()]
        if any_one:
            self._places[binding], wanted = [*wanted], []
        else:
            rarest = min(wanted, key=lambda condition: len(self._filed.get(condition, ())), default=None)
            self._places[binding] = [rarest]
        for place in self._places[binding]:
            self._filed.setdefault(place, {})[binding] = frozenset(wanted)

    def remove(self, binding: Binding) -> None:
        for place in self._places.pop(binding):
            del self._filed[place][binding]
            if not self._filed[place]:
                del self._filed[place]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        met = {(name, value) for name, field in headers.items() for value in (_comparable(field), None)}
        filed = (self._filed[place] for place in (None, *met) if place in self._filed)
        return {binding: None for some in filed for binding, wanted in some.items() if wanted <= met}
