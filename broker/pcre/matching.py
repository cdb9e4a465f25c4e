"""Compiles and runs patterns, so that none can hang a process and a name always gets the same answer."""

import contextlib
import functools
import logging
import re
from typing import Any, Final

from pcre2 import LibraryError
from pcre2 import _cy as library  # pcre2.compile() insists on JavaScript's meaning of \x and \u.

from broker.pcre.dialect import translate

log = logging.getLogger("leveret.node")

LENGTH_MAX: Final = 16_384
# PCRE2 counts afresh at each byte where it tries a match, so only the first can be given many steps.
STEPS_MAX: Final = 5_000
STEPS_AT_START_MAX: Final = 100_000
HEAP_KIB_MAX: Final = 16_384
_ALT_BSUX: Final = 0x2
_NEVER_BACKSLASH_C: Final = 0x100000
_PLAIN_START: Final = re.compile(r"\^((?:[\w:/-]|\\[.:/-])+)", re.ASCII)
_CONTEXT: Final = library.create_match_context()

_reported: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str, steps: int) -> Any:
    """Or, as a string, what is wrong with it. Never by JIT, whose steps depend on the processor."""
    if len(pattern) > LENGTH_MAX:
        return f"it is longer than {LENGTH_MAX} characters"
    if "\0" in pattern:
        return "it holds a NUL character, where RabbitMQ would take it to end"
    options, rest = translate(pattern)
    limited = f"{options}(*LIMIT_MATCH={steps})(*LIMIT_HEAP={HEAP_KIB_MAX}){rest}"
    try:
        return library.compile(limited.encode(errors="surrogateescape"), 0, _ALT_BSUX | _NEVER_BACKSLASH_C)
    except LibraryError as error:
        return error.msg.partition("; ")[2]  # Without the position, which is not in the user's text.


def problem(pattern: str) -> str | None:
    """Why the pattern cannot be used, if it cannot."""
    compiled = _compiled(pattern, STEPS_MAX)
    return compiled if isinstance(compiled, str) else None


def matches(pattern: str, text: str) -> bool:
    """Unanchored. A pattern that cannot be used matches nothing, and so does one that runs out of steps."""
    if isinstance(compiled := _compiled(pattern, STEPS_MAX), str):
        return False
    subject = text.encode(errors="surrogateescape")
    try:
        return library.match(compiled, subject, len(subject), 0, _CONTEXT)[0] is not None
    except LibraryError:
        return _matches_at_start(pattern, subject)


def _matches_at_start(pattern: str, subject: bytes) -> bool:
    compiled = _compiled(pattern, STEPS_AT_START_MAX)
    with contextlib.suppress(LibraryError):
        if library.match(compiled, subject, len(subject), 0, _CONTEXT, library.MatchOption.ANCHORED)[0]:
            return True
    if pattern not in _reported:
        _reported.add(pattern)
        # Not the subject, which may be a password.
        log.warning(
            "the pattern %.200r takes too many steps on some names, and does not match those", pattern
        )
    return False


def prefix(pattern: str) -> str:
    """A text with which all that the pattern matches begins, if one is plain to see."""
    found = None if "|" in pattern else _PLAIN_START.match(pattern)
    return found[1].replace("\\", "")[:-1] if found else ""  # A quantifier may follow the last character.


def escape(text: str) -> str:
    """A pattern for this very text. Python's escapes mean the same to PCRE."""
    return re.escape(text).replace("\0", r"\x00")
