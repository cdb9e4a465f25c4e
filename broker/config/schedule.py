"""The times at which a log rotates, in newsyslog's notation: $D0, $W0D23, $M1D0, $MLD6, $H30."""

import calendar
import re
from datetime import datetime, timedelta
from typing import NamedTuple

from broker.config.errors import quoted

_LAST_DAY = 31
_NOTATION = re.compile(
    r"\$(?=.)(?:W(?P<weekday>[0-6])|M(?P<day>L|0?[1-9]|[12][0-9]|3[01]))?"
    r"(?:D(?P<hour>[01]?[0-9]|2[0-3]))?(?:H(?P<minute>[0-5]?[0-9]))?"
)


class Schedule(NamedTuple):
    """None stands for every hour, weekday or day of the month."""

    minute: int
    hour: int | None
    weekday: int | None  # 0 is Sunday.
    day: int | None

    def latest(self, now: datetime) -> datetime:
        """The last scheduled time that is not after `now`."""
        step = timedelta(hours=1) if self.hour is None else timedelta(days=1)
        hour = now.hour if self.hour is None else self.hour
        moment = now.replace(hour=hour, minute=self.minute, second=0, microsecond=0)
        while moment > now or not self._falls_on(moment):
            moment -= step
        return moment

    def _falls_on(self, moment: datetime) -> bool:
        if self.day is not None:
            return moment.day == min(self.day, calendar.monthrange(moment.year, moment.month)[1])
        return self.weekday is None or moment.isoweekday() % 7 == self.weekday


def parse_schedule(text: str) -> Schedule:
    match = _NOTATION.fullmatch(text.upper())
    if not match:
        raise ValueError(f"{quoted(text)} is not a rotation time, such as $D0, $W0D23 or $M1D0")
    weekday, day, hour, minute = match.group("weekday", "day", "hour", "minute")
    return Schedule(
        minute=int(minute or 0),
        hour=int(hour or 0) if weekday or day or hour else None,
        weekday=int(weekday) if weekday else None,
        day=_LAST_DAY if day == "L" else int(day) if day else None,
    )
