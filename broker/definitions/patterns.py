"""Users' regular expressions, in permissions and policies, run so that none can hang a process."""

import functools
import logging
import math
from typing import Final

import regex

from broker.amqp.errors import PreconditionFailed

log = logging.getLogger("leveret.node")

PATTERN_LENGTH_MAX: Final = 16_384
# The compiler unrolls counted repeats, so nested ones cost their product.
REPEATS_MAX: Final = 100_000
MATCH_SECONDS_MAX: Final = 0.05  # Of processor time.
_BRACES_MAX: Final = 256
_TOKEN: Final = regex.compile(
    r"""(?P<nothing> \(\?\#(?:\\.|[^)\\])*\) | \(\?[a-zA-Z0-9-]*\) )
      | \{(?P<count>\d+)(?:,\d*)?\}
      | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]
      | \\. | .""",
    regex.VERBOSE | regex.DOTALL,
)
# Free spacing, nested sets and odd class names, under which _TOKEN cannot tell a group from text.
_OTHER_SYNTAX: Final = regex.compile(r"\(\?[a-zA-Z0-9-]*[xV]|\[:(?!\^?\w+:\])")

_too_slow: set[str] = set()


def check(pattern: str) -> None:
    """Raises PreconditionFailed unless the pattern can be used."""
    if isinstance(problem := _compiled(pattern), str):
        raise PreconditionFailed(f"'{pattern[:200]}' is not a usable regular expression: {problem}")


def _times(digits: str) -> int:
    return int(digits.lstrip("0")[:10] or 1) or 1


def _unrolled_size(pattern: str) -> int:
    if _OTHER_SYNTAX.search(pattern):  # Each repeat is then taken to hold all the others.
        if pattern.count("{") > _BRACES_MAX:
            return REPEATS_MAX + 1
        counts = (
            regex.sub(r"\s|#.*", "", text)
            for text in regex.findall(r"\{((?:[\d\s]|#.*)*)", pattern, overlapped=True)
        )
        return len(pattern) * math.prod(map(_times, counts))
    groups, last = [0], 0  # The size of each open group, and of what a repeat would apply to.
    for token in _TOKEN.finditer(pattern):
        if token["count"]:
            times = _times(token["count"])
            groups[-1] += last * (times - 1)
            last *= times
        elif token[0] == "(":
            groups.append(0)
        elif not token["nothing"]:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern[str] | str:
    """Or what is wrong with it."""
    if len(pattern) > PATTERN_LENGTH_MAX:
        return f"it is longer than {PATTERN_LENGTH_MAX} characters"
    if _unrolled_size(pattern) > REPEATS_MAX:
        return f"its counted repeats come to more than {REPEATS_MAX}"
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        return str(error)


def matches(pattern: str, name: str) -> bool:
    """Unanchored. A match that runs out of time counts as none."""
    # A pattern that passed `check` can still be spoilt by the name that replaces {username}.
    if isinstance(compiled := _compiled(pattern), str):
        return False
    # Once it has proved slow it gets less time, or 10,000 queues would each cost the whole of it.
    timeout = MATCH_SECONDS_MAX / 100 if pattern in _too_slow else MATCH_SECONDS_MAX
    try:
        return compiled.search(name, timeout=timeout) is not None
    except (TimeoutError, MemoryError):
        if pattern not in _too_slow:
            log.warning("the pattern %r takes too long on %r, which therefore does not match", pattern, name)
        _too_slow.add(pattern)
        return False


def escape(text: str) -> str:
    return regex.escape(text)
