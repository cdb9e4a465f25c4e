"""Filtering, sorting, paging and columns."""

import operator
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeVar

import msgspec
from starlette.responses import Response

from broker.definitions import patterns
from broker.management.answering import Refusal, as_json
from broker.management.api.call import Call, Row

T = TypeVar("T")
PAGE_SIZE_MAX: Final = 500
COLUMNS_MAX: Final = 200
FILTER_SECONDS_MAX: Final = 1.0
# A list is in the order of those of these fields that its rows have.
_ORDER: Final = (
    "priority",
    "vhost",
    "source",
    "destination",
    "routing_key",
    "properties_key",
    "user",
    "name",
)


class _Wishes(msgspec.Struct):
    columns: str = ""
    sort: str = ""
    sort_reverse: bool = False
    disable_stats: bool = False
    page: int | None = None
    page_size: int = 100
    name: str = ""
    use_regex: bool = False


def _paths(text: str) -> list[list[str]]:
    if text.count(",") + text.count(".") > 3 * COLUMNS_MAX or text.count(",") >= COLUMNS_MAX:
        raise Refusal(400, f"more than {COLUMNS_MAX} columns are named")
    return [name.strip().split(".") for name in text.split(",") if name]


def _select(row: Any, paths: list[list[str]]) -> Any:
    if not isinstance(row, dict):
        return [_select(item, paths) for item in row] if isinstance(row, list) else row
    chosen: Row = {}
    inner: dict[str, list[list[str]]] = {}
    for first, *rest in paths:
        if first in row and not rest:
            chosen[first] = row[first]
        elif isinstance(row.get(first), dict | list):
            inner.setdefault(first, []).append(rest)
    return {name: _select(row[name], rests) for name, rests in inner.items()} | chosen


def _trim(rows: list[Row], wishes: _Wishes) -> list[Row]:
    if wishes.disable_stats:
        rows = [{k: v for k, v in row.items() if k != "message_stats"} for row in rows]
    paths = _paths(wishes.columns)
    return [_select(row, paths) for row in rows] if paths else rows


def trimmed(call: Call, row: Row) -> Row:
    return _trim([row], call.query(_Wishes))[0]


def _order(value: Any) -> tuple[int, Any]:
    """One order for values of any type."""
    if value is None:
        return 0, 0
    return (1, value) if isinstance(value, int | float) else (2, str(value))


def _at(row: Any, path: list[str]) -> Any:
    for name in path:
        row = row.get(name) if isinstance(row, dict) else None
    return row


def _named(items: list[T], name_of: Callable[[T], str], wishes: _Wishes) -> list[T]:
    if not wishes.name:
        return items
    if not wishes.use_regex:
        part = wishes.name.casefold()
        return [item for item in items if part in name_of(item).casefold()]
    patterns.check(pattern := "(?i)" + wishes.name)
    kept, deadline_s = [], time.process_time() + FILTER_SECONDS_MAX
    for item in items:
        if patterns.matches(pattern, name_of(item)):
            kept.append(item)
        if time.process_time() > deadline_s:
            raise Refusal(400, "the regular expression takes too long")
    return kept


def _page(wishes: _Wishes, count: int) -> slice:
    if wishes.page is None:
        return slice(None)
    if wishes.page < 1 or not 1 <= wishes.page_size <= PAGE_SIZE_MAX:
        reason = f"Invalid pagination parameters: pages begin at 1, and hold 1 to {PAGE_SIZE_MAX} items"
        raise Refusal(400, reason, error="invalid_pagination_parameters")
    if (first := (wishes.page - 1) * wishes.page_size) > count:
        reason = f"Page out of range, page: {wishes.page} page size: {wishes.page_size}, len: {count}"
        raise Refusal(400, reason, error="page_out_of_range")
    return slice(first, first + wishes.page_size)


async def of_rows(call: Call, rows: list[Row]) -> Response:
    async def same(chosen: list[Row]) -> list[Row]:
        return chosen

    if fields := [name for name in _ORDER if rows and name in rows[0]]:
        rows = sorted(rows, key=operator.itemgetter(*fields))
    return await of_items(call, rows, {"name": lambda row: row.get("name", "")}, same)


async def of_items(
    call: Call,
    items: list[T],
    keys: Mapping[str, Callable[[T], Any]],
    rows_of: Callable[[list[T]], Awaitable[list[Row]]],
) -> Response:
    """`keys` read fields from an item without making its row, so that a page of a long list is cheap.

    Without a key for the vhost, the items are in order already."""
    wishes, total = call.query(_Wishes), len(items)
    if wishes.page:
        items = _named(items, keys["name"], wishes)
    page = _page(wishes, len(items))
    if vhost_of := keys.get("vhost"):
        items = sorted(items, key=lambda item: (vhost_of(item), keys["name"](item)))
    if not wishes.sort or wishes.sort in keys:
        if key := keys.get(wishes.sort):
            items.sort(key=lambda item: _order(key(item)))
        rows = await rows_of((items[::-1] if wishes.sort_reverse else items)[page])
    else:
        paths = _paths(wishes.sort)
        rows = sorted(await rows_of(items), key=lambda row: [_order(_at(row, path)) for path in paths])
        rows = (rows[::-1] if wishes.sort_reverse else rows)[page]
    rows = _trim(rows, wishes)
    if not wishes.page:
        return as_json(rows)
    return as_json(
        {
            "items": rows,
            "page": wishes.page,
            "page_size": wishes.page_size,
            "page_count": -(-len(items) // wishes.page_size),
            "item_count": len(rows),
            "filtered_count": len(items),
            "total_count": total,
        }
    )
