import contextlib

import pamqp.frame
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import commands
from pamqp.header import ContentHeader

from broker.amqp import methods, tables
from broker.amqp.errors import AmqpError, FrameError, IllegalSyntax, NotFound
from broker.amqp.properties import Properties, without_headers
from broker.native.batch import Batch
from broker.native.tables import TABLE_DEPTH_MAX
from tests.support import wire
from tests.support.seeded import seeded

names = st.text(max_size=5)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | names
    | st.binary()
)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=5)
SIZES = {
    "t": 1,
    "b": 1,
    "B": 1,
    "s": 2,
    "u": 2,
    "I": 4,
    "i": 4,
    "l": 8,
    "f": 4,
    "d": 8,
    "D": 5,
    "T": 8,
    "V": 0,
}
EVERY_TYPE = [(letter.encode(), letter.encode() + b"\xff" * size) for letter, size in SIZES.items()]
EVERY_TYPE += [(b"\xfe", b"S" + wire.longstr(b"\xff")), (b"A", b"A" + wire.longstr(b"b\x01V"))]


@seeded
@given(st.dictionaries(names, values, max_size=3))
def test_a_table_comes_back_as_it_went_in(table):
    assert tables.plain(tables.decode(tables.encode(table))) == table


def test_removing_a_header_keeps_the_bytes_of_the_others():
    encoded = wire.with_headers((b"old", b"t\x01"), *EVERY_TYPE)
    assert without_headers(encoded, ["old"]) == wire.with_headers(*EVERY_TYPE)


@pytest.mark.parametrize("others", [None, (), EVERY_TYPE, ((b"n", b"b\x09"), (b"says", b"S\0\0\0\1n"))])
def test_the_count_of_returns_is_set_and_every_other_byte_kept(others):
    def properties(fields):
        table = b"" if fields is None else wire.table(*fields)
        return b"%c\x80" % (0x80 if fields is None else 0xA0) + b"\x04text" + table + b"\x02id"

    messages = Batch()
    for _ in range(2):
        messages.add(b"exchange", b"key", properties(others), b"body")
    messages.stamp(0, 0, 0)
    messages.mark(0, below_index=1, returns=3)

    messages.note_returns(b"n")

    expected = dict(others or ()) | {b"n": b"l" + (3).to_bytes(8)}
    assert messages.envelope(0)[:3] == (b"exchange", b"key", properties(expected.items()))
    assert (messages.body(0), messages.envelope(1).properties) == (b"body", properties(others))


@seeded
@given(st.integers(0, 200), st.binary(max_size=2), st.integers(0, 3))
def test_python_and_the_scanner_agree_on_which_tables_are_damaged(at, noise, cut):
    table = bytearray(wire.table(*EVERY_TYPE)[4:])
    at %= len(table)
    table[at : at + cut] = noise
    accepted = []
    with contextlib.suppress(FrameError):
        tables.decode(bytes(table))
        accepted.append("python")
    with contextlib.suppress(ValueError):
        Batch().add(b"", b"", b"\x20\x00" + wire.longstr(bytes(table)), b"")
        accepted.append("scanner")
    assert accepted in ([], ["python", "scanner"])


def test_nesting_has_a_limit_both_ways():
    table = {}
    for _ in range(TABLE_DEPTH_MAX - 1):
        table = {"t": table}
    deepest = tables.encode(table)
    assert tables.plain(tables.decode(deepest)) == table
    with pytest.raises(ValueError, match="nested"):
        tables.encode({"t": table})
    with pytest.raises(FrameError, match="nested"):
        tables.decode(b"\x01tF" + wire.longstr(deepest))


def test_properties_are_read_as_pamqp_writes_them():
    given = commands.Basic.Properties(content_type="a/b", priority=3, message_type="kind", app_id="ü")
    encoded = pamqp.frame.marshal(ContentHeader(properties=given), 1)[19:-1]
    properties = Properties(encoded)
    assert properties.values == {
        "content_type": b"a/b",
        "priority": 3,
        "type": b"kind",
        "app_id": "ü".encode(),
    }
    assert properties.encode() == encoded


SAMPLES = {"bit": True, "octet": 7, "short": 300, "long": 70_000, "longlong": 2**40, "shortstr": "ü"}


@pytest.mark.parametrize("kind", commands.INDEX_MAPPING.values(), ids=methods.label)
def test_every_method_comes_back_whole_and_is_refused_cut_or_padded(kind):
    samples = {**SAMPLES, "longstr": "long", "table": {"a": 1}}
    fields = {name: samples[kind.amqp_type(name)] for name in kind.attributes()}
    payload = methods.encode(1, kind, **fields)[7:-1]
    decoded = methods.decode(payload)
    expected = {**SAMPLES, "longstr": b"long", "table": tables.encode({"a": 1})}
    assert [getattr(decoded, name) for name in fields] == [expected[kind.amqp_type(name)] for name in fields]
    for damaged in [payload[:end] for end in range(len(payload))] + [payload + b"\0"]:
        with pytest.raises(FrameError):
            methods.decode(damaged)


def test_a_routing_key_may_be_any_bytes_and_a_name_must_be_text():
    odd = tables.to_text(b"\xff")
    assert methods.decode(methods.encode(1, commands.Queue.Bind, routing_key=odd)[7:-1]).routing_key == odd
    with pytest.raises(IllegalSyntax, match="UTF-8"):
        methods.decode(methods.encode(1, commands.Queue.Bind, queue=odd)[7:-1])


@pytest.mark.parametrize("reason", ["€" * 200, "x" + "€" * 200, tables.to_text(b"\xff")])
def test_any_reason_makes_a_reply_that_a_client_can_read(reason):
    close = pamqp.frame.unmarshal(methods.encode_close(1, NotFound(reason)))[2]
    assert close.reply_text.startswith("NOT_FOUND - ")
    assert isinstance(AmqpError.from_code(close.reply_code, ""), NotFound)
