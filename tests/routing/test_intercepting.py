from hypothesis import given
from hypothesis import strategies as st

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.native.batch import Batch
from broker.native.intercepting import add_properties
from tests.support.seeded import seeded

headers = st.dictionaries(st.sampled_from(["a", "b", "ab", "CC"]), st.sampled_from([None, 1, "x", ["y"]]))
values = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["content_type", "message_id", "type", "app_id"], st.binary(max_size=3)),
        **dict.fromkeys(["priority", "timestamp"], st.integers(0, 9)),
        "headers": headers.map(tables.encode),
    },
)


@seeded
@given(values, st.sampled_from([None, 77]), st.booleans())
def test_only_the_headers_and_the_timestamp_change(values, timestamp, forces):
    before, messages = Properties(), Batch()
    before.values = values
    for _ in range(2):
        messages.add(b"x", b"key", before.encode(), b"body")

    add_properties(
        messages, 1, tables.encode({"a": "default"}), tables.encode({"b": "forced"}), timestamp, forces
    )

    after = Properties(messages.envelope().properties)
    assert tables.plain(after.headers()) == {"a": "default", **tables.plain(before.headers()), "b": "forced"}
    expected = values | {"headers": after.values["headers"]}
    if timestamp and (forces or "timestamp" not in values):
        expected["timestamp"] = timestamp
    assert (after.values, messages.body(), messages.envelope().key) == (expected, b"body", b"key")
    assert messages.envelope(1).properties == before.encode()
