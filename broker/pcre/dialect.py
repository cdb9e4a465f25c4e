"""Spells a pattern so that PCRE2 reads it as Erlang's PCRE 8 does.

Erlang sorts the bytes above 127 into letters and others by Latin-1, and takes as plain text several
things that PCRE2 refuses or gives a meaning, such as the hyphen in [\\w-.] and the braces in a{,3}.
"""

import re
from itertools import pairwise
from typing import Final

_UPPER: Final = ((0x41, 0x5A), (0xC0, 0xD6), (0xD8, 0xDE))
_LOWER: Final = ((0x61, 0x7A), (0xAA, 0xAA), (0xB5, 0xB5), (0xBA, 0xBA), (0xDF, 0xF6), (0xF8, 0xFF))
_ALNUM: Final = ((0x30, 0x39), *_UPPER, *_LOWER)
_ASCII_PUNCT: Final = ((0x21, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7E))
_HIGH_PUNCT: Final = ((0xA0, 0xA9), (0xAB, 0xB4), (0xB6, 0xB9), (0xBB, 0xBF), (0xD7, 0xD7), (0xF7, 0xF7))
_CLASSES: Final = {
    "upper": _UPPER,
    "lower": _LOWER,
    "alpha": _UPPER + _LOWER,
    "alnum": _ALNUM,
    "word": (*_ALNUM, (0x5F, 0x5F)),
    "punct": _ASCII_PUNCT + _HIGH_PUNCT,
    "graph": ((0x21, 0x7E), (0xA0, 0xFF)),
    "print": ((0x20, 0x7E), (0xA0, 0xFF)),
    "cntrl": ((0x00, 0x1F), (0x7F, 0x9F)),
    "ascii": ((0x00, 0xFF),),  # PCRE 8 makes it of the last two.
}
_NOTHING: Final = r"\P{Any}"

_OPTIONS: Final = re.compile(
    r"(?:\(\*(?:UTF8?|UCP|NO_\w+|LIMIT_\w+=\d+|CR|LF|CRLF|ANY|ANYCRLF|BSR_\w+|NOTEMPTY\w*)\))*", re.ASCII
)
_FREE_SPACING: Final = re.compile(r"\(\?[a-zA-Z]*x[a-zA-Z-]*\)")
_QUOTED: Final = r"\\Q.*?(?:\\E|\Z)"
_ESCAPE: Final = r"\\[xopPgkN]\{[^}]*\}|\\[cpP].|\\x[0-9a-fA-F]|\\."
_POSIX: Final = r"\[:\^?[a-z]+:\]"
_IN_SET: Final = re.compile(rf"{_QUOTED}|{_ESCAPE}|{_POSIX}|.", re.DOTALL)
_SET: Final = rf"(?P<opening>\[\^?+)(?P<members>\]?+(?:{_QUOTED}|{_ESCAPE}|{_POSIX}|[^\]\\])*+)\]"
_SPECIAL: Final = rf"{_QUOTED}|\(\?\#[^)]*\)|\[\[:[<>]:\]\]|{_SET}|\[.*|{_ESCAPE}|\{{(?!\d+(?:,\d*)?\}})"
_TOKEN: Final = re.compile(_SPECIAL, re.DOTALL)
_TOKEN_OR_COMMENT: Final = re.compile(rf"\#[^\n]*|{_SPECIAL}", re.DOTALL)
_STANDS_FOR_MANY: Final = re.compile(rf"\\[dDhHsSvVwWpP]|{_POSIX}")


def _members(name: str, *, last: int | None = None) -> str:
    """With `last`, the characters up to it that are not in the class."""
    ranges = sorted(_CLASSES[name])
    if last is not None:
        gaps = pairwise([(-1, -1), *ranges, (last + 1, last + 1)])
        ranges = [(before[1] + 1, after[0] - 1) for before, after in gaps if before[1] + 1 < after[0]]
    return "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges) or _NOTHING


_WORD: Final = f"[{_members('word')}]"
_PLAIN_ANYWHERE: Final = {"\\" + letter: letter for letter in "ijmqyFIJMOTY"} | {r"\x": r"\x00"}
_PLAIN_IN_SET: Final = _PLAIN_ANYWHERE | {"\\" + letter: letter for letter in "gkzABCGKRXZ"}
_PLAIN: Final = _PLAIN_ANYWHERE | {"{": r"\{", r"\C": "(?s:.)"}
_BY_LATIN_1: Final = _PLAIN | {
    r"\w": _WORD,
    r"\W": f"[^{_members('word')}]",
    r"\b": f"(?(?<={_WORD})(?!{_WORD})|(?={_WORD}))",
    r"\B": f"(?(?<={_WORD})(?={_WORD})|(?!{_WORD}))",
    "[[:<:]]": f"(?<!{_WORD})(?={_WORD})",
    "[[:>:]]": f"(?<={_WORD})(?!{_WORD})",
}


def _latin_1_in_set(last: int) -> dict[str, str]:
    spelled = {f"[:{name}:]": _members(name) for name in _CLASSES}
    spelled |= {f"[:^{name}:]": _members(name, last=last) for name in _CLASSES}
    return _PLAIN_IN_SET | spelled | {r"\w": spelled["[:word:]"], r"\W": spelled["[:^word:]"]}


_BYTES_IN_SET: Final = _latin_1_in_set(0xFF)
_UTF_IN_SET: Final = _latin_1_in_set(0x10FFFF)


def _set_members(members: str, spellings: dict[str, str]) -> str:
    tokens = _IN_SET.findall(members)
    spelled = [spellings.get(token, token) for token in tokens]
    for at, (before, token) in enumerate(pairwise(tokens), 1):
        if token == "-" and _STANDS_FOR_MANY.match(before):
            spelled[at] = r"\-"
        elif spelled[at - 1] == "-" and _STANDS_FOR_MANY.match(token):
            spelled[at] = _NOTHING + spelled[at]  # It must still be refused as the end of a range.
    return "".join(spelled)


def translate(pattern: str) -> tuple[str, str]:
    """Into the options that must come first, less any limits of its own, and the rest."""
    start = _OPTIONS.match(pattern)
    assert start
    options, rest = re.sub(r"\(\*LIMIT_[^)]*\)", "", start[0]), pattern[start.end() :]
    if "(*UCP)" in options:
        outside, inside = _PLAIN, _PLAIN_IN_SET
    else:
        outside, inside = _BY_LATIN_1, _UTF_IN_SET if "(*UTF" in options else _BYTES_IN_SET

    def spell(token: re.Match[str]) -> str:
        if token["opening"]:
            return f"{token['opening']}{_set_members(token['members'], inside)}]"
        return outside.get(token[0], token[0])

    return options, (_TOKEN_OR_COMMENT if _FREE_SPACING.match(rest) else _TOKEN).sub(spell, rest)
