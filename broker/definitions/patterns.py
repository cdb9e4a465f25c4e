"""Users' regular expressions, in permissions and policies, run so that none can hang a process."""

import functools
import logging
from typing import Final

import regex

from broker.amqp.errors import PreconditionFailed

log = logging.getLogger("leveret.node")

PATTERN_LENGTH_MAX: Final = 16_384
# The compiler unrolls counted repeats, so nested ones cost their product.
REPEATS_MAX: Final = 100_000
MATCH_SECONDS_MAX: Final = 0.05  # Of processor time.
_COUNTED_REPEAT: Final = regex.compile(r"(\)?)\{(\d+)")

_too_slow: set[str] = set()


def check(pattern: str) -> None:
    """Raises PreconditionFailed unless the pattern can be used."""
    problem = None
    if len(pattern) > PATTERN_LENGTH_MAX:
        problem = f"it is longer than {PATTERN_LENGTH_MAX} characters"
    elif _unrolled_size(pattern) > REPEATS_MAX:
        problem = f"its counted repeats come to more than {REPEATS_MAX}"
    else:
        try:
            _compiled(pattern)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            problem = str(error)
    if problem:
        raise PreconditionFailed(f"'{pattern[:200]}' is not a usable regular expression: {problem}")


def _unrolled_size(pattern: str) -> int:
    """An upper bound: every repeated group is taken to hold all that comes before it."""
    size = 0
    for group, count in _COUNTED_REPEAT.findall(pattern):
        times = int(count[:10])
        size = max(size, 1) * max(times, 1) if group else size + times
        if size > REPEATS_MAX:
            break
    return size


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


def matches(pattern: str, name: str) -> bool:
    """Unanchored. A match that runs out of time counts as none."""
    # Once it has proved slow it gets less time, or 10,000 queues would each cost the whole of it.
    timeout = MATCH_SECONDS_MAX / 100 if pattern in _too_slow else MATCH_SECONDS_MAX
    try:
        return _compiled(pattern).search(name, timeout=timeout) is not None
    except TimeoutError:
        if pattern not in _too_slow:
            log.warning("the pattern %r takes too long on %r, which therefore does not match", pattern, name)
        _too_slow.add(pattern)
        return False


def escape(text: str) -> str:
    return regex.escape(text)
