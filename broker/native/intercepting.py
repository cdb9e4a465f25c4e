"""Adds headers and a timestamp to a run of messages. See native/intercepting.h."""

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch, MalformedMessage


def add_properties(
    messages: Batch, count: int, defaults: bytes, forced: bytes, timestamp: int | None, forces_timestamp: bool
) -> None:
    """`defaults` and `forced` are tables with no name in common, and without CC or BCC."""
    tables = ffi.from_buffer(defaults), ffi.from_buffer(forced)
    fields = (*tables, len(defaults), len(forced), timestamp is not None, forces_timestamp, timestamp or 0)
    if not lib.batch_intercept(messages._c, count, ffi.new("interception *", fields)):
        raise MalformedMessage
