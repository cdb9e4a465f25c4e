"""A quick look at a field table. See native/properties.h."""

from typing import Final

from broker.native._c import lib

TABLE_DEPTH_MAX: Final[int] = lib.TABLE_DEPTH_MAX


def count_values(table: bytes) -> int:
    """At every depth, up to where it is malformed."""
    values: int = lib.table_inspect(table, len(table)).values
    return values
