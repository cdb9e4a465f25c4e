"""The keys, words and headers that an exchange's bindings name. See native/route_names.h."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from broker.native import functions as lib
from broker.native._c import ffi

# The kinds of name. A word that must stand at some position has that number as its kind.
KEY: Final = lib.NAME_KEY
WORD_ANYWHERE: Final = lib.NAME_WORD_ANYWHERE
HEADER: Final = lib.NAME_HEADER
SIGN_HEADER: Final = lib.NAME_SIGN_HEADER
FIELD: Final = lib.NAME_FIELD


class Name(NamedTuple):
    kind: int
    text: bytes


class RouteNames:
    __slots__ = ("_c",)

    def __init__(self) -> None:
        self._c = ffi.gc(ffi.new("route_names *"), lib.route_names_free)

    def add(self, names: Iterable[Name]) -> None:
        for kind, text in names:
            lib.route_names_add(self._c, kind, text, len(text))

    def remove(self, names: Iterable[Name]) -> None:
        for kind, text in names:
            lib.route_names_remove(self._c, kind, text, len(text))

    def uses(self, names: Iterable[Name]) -> int:
        return sum(lib.route_names_uses(self._c, kind, text, len(text)) for kind, text in names)

    def renew(self, names: Iterable[Name]) -> None:
        """No answer is found again for a message that has one of these."""
        for kind, text in names:
            lib.route_names_renew(self._c, kind, text, len(text))
