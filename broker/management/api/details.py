"""Adds rates, and samples for charts, to the figures in a row."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Final, NamedTuple

import msgspec

from broker.management.api.call import Call, Row
from broker.management.counts import NodeCounts, VhostCounts
from broker.management.figures import ChurnFigures, DeliveryFigures, PublishFigures, QueueFigures
from broker.management.series import History

Seconds = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
EARLY_SHARE: Final = 0.1  # Of a step: a sample that is a moment early still counts for it.


class _Ranges(msgspec.Struct):
    msg_rates_age: Seconds = 0
    msg_rates_incr: Seconds = 0
    lengths_age: Seconds = 0
    lengths_incr: Seconds = 0
    data_rates_age: Seconds = 0
    data_rates_incr: Seconds = 0
    node_stats_age: Seconds = 0
    node_stats_incr: Seconds = 0


class _Point(NamedTuple):
    time_ms: int
    figures: Sequence[int]


class Group(NamedTuple):
    """Some of the figures of one series."""

    range: str
    positions: dict[str, int]
    are_levels: bool = False


def _group(range_name: str, fields: Sequence[str], shown: Iterable[str], *, levels: bool = False) -> Group:
    return Group(range_name, {name: fields.index(name) for name in shown}, levels)


_PUBLISHES: Final = ("publish", "confirm", "return_unroutable", "drop_unroutable")
_DELIVERIES: Final = DeliveryFigures._fields
LENGTHS: Final = _group(
    "lengths", QueueFigures._fields, ("messages", "messages_ready", "messages_unacknowledged"), levels=True
)
QUEUE: Final = _group("msg_rates", QueueFigures._fields, ("publish", *_DELIVERIES))
DELIVERIES: Final = _group("msg_rates", QueueFigures._fields, _DELIVERIES)
PUBLISHES: Final = _group("msg_rates", PublishFigures._fields, _PUBLISHES)
CHANNEL: Final = _group(
    "msg_rates", PublishFigures._fields + DeliveryFigures._fields, _PUBLISHES + DeliveryFigures._fields
)
EXCHANGE: Final = Group("msg_rates", {"publish_in": 0, "publish_out": 1})
TRAFFIC: Final = Group("data_rates", {"recv_oct": 0, "send_oct": 1})
CHURN: Final = _group("msg_rates", ChurnFigures._fields, ChurnFigures._fields)
NODE: Final = Group("node_stats", {"mem_used": 0, "disk_free": 1, "fd_used": 2}, are_levels=True)
VHOST_TRAFFIC: Final = _group("data_rates", VhostCounts._fields, ("recv_oct", "send_oct"))
DISK: Final = _group("msg_rates", VhostCounts._fields, ("disk_reads", "disk_writes"))
NODE_LEVELS: Final = _group("node_stats", NodeCounts._fields, NodeCounts._fields[:2], levels=True)
NODE_COUNTS: Final = _group("node_stats", NodeCounts._fields, NodeCounts._fields[2:])
# Who sends how much to whom. It is empty in RabbitMQ too, unless rates_mode is "detailed".
NO_FLOWS: Final = ()
_STILL: Final = {"rate": 0.0}


def rate_of(history: History, group: Group, name: str) -> Callable[[Hashable], float]:
    position = group.positions[name]
    return lambda key: rates[position] if (rates := history.rates(key)) else 0.0


class Details:
    def __init__(self, call: Call, *, with_samples: bool = False) -> None:
        self._history = call.monitor.history
        self._ranges = call.query(_Ranges) if with_samples else _Ranges()

    def add(self, row: Row, key: Hashable, group: Group, figures: Sequence[int] | None = None) -> Row:
        """With `figures`, it adds the figures themselves too."""
        rates, points = self._history.rates(key), self._points(key, group)
        for name, position in group.positions.items():
            if figures is not None:
                row[name] = figures[position]
            details = _STILL if not rates else {"rate": _possible(rates[position], group)}
            if points is not None:
                details = details | _samples(*points, position, group)
            row[name + "_details"] = details
        return row

    def add_idle_since(self, row: Row, key: Hashable, figures: Sequence[int]) -> None:
        if since_ms := self._history.idle_since_ms(key, figures):
            row["idle_since"] = datetime.fromtimestamp(since_ms / 1000, UTC).isoformat(
                timespec="milliseconds"
            )

    def _points(self, key: Hashable, group: Group) -> tuple[list[_Point], _Point | None] | None:
        """Newest first, and the one before the oldest if that is known."""
        if not (age_s := getattr(self._ranges, group.range + "_age")):
            return None
        history, step_ms = self._history, 1000 * getattr(self._ranges, group.range + "_incr")
        points: list[_Point] = []
        last_step, earlier = -1, None
        for ago in range(history.depth(key)):
            elapsed_ms = history.time_ms(0) - history.time_ms(ago)
            step = int(elapsed_ms / step_ms + EARLY_SHARE) if step_ms else ago
            earlier = ago
            if step > last_step:
                if points and points[0].time_ms - points[-1].time_ms >= 1000 * age_s:
                    break
                points.append(_Point(history.time_ms(ago), history.at(key, ago)))
                last_step, earlier = step, None
        return points, None if earlier is None else _Point(history.time_ms(earlier), history.at(key, earlier))


def _possible(rate: float, group: Group) -> float:
    """A counter falls only when what it counted is replaced."""
    return rate if group.are_levels else max(rate, 0.0)


def _samples(points: list[_Point], earlier: _Point | None, position: int, group: Group) -> Row:
    def rate(new: _Point, old: _Point) -> float:
        growth = new.figures[position] - old.figures[position]
        return _possible(round(1000 * growth / max(new.time_ms - old.time_ms, 1), 1), group)

    if not points:
        return {"samples": []}
    samples = [
        {
            "timestamp": point.time_ms,
            "sample": point.figures[position],
            "rate": before and rate(point, before),
        }
        for point, before in zip(points, [*points[1:], earlier], strict=True)
    ]
    average = sum(point.figures[position] for point in points) / len(points)
    return {"samples": samples, "avg": average, "avg_rate": rate(points[0], points[-1])}
