"""An export always imports, and gives the same definitions back."""

import json
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import commands

from broker.amqp import methods, tables
from broker.config.settings import Settings
from broker.definitions import accounts, documents, exporting, importing, plain, topology
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.records import Binding, Exchange, Queue
from tests.support import wire
from tests.support.operations import perform
from tests.support.seeded import seeded

SIZES = dict(zip("tbBsuIilLfdTDV", (1, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 5, 0), strict=True))
NAMES = st.binary(max_size=4) | st.sampled_from([b"a", b"b", b"\xff", b"\\xff", b"\xff" * 255])


def table_of(fields):
    return wire.table(*fields)[4:]


def fixed(letter, size):
    edges = st.sampled_from([b"\xff" * size, b"\x7f\xf0".ljust(size, b"\0")[:size]])
    return (edges | st.binary(min_size=size, max_size=size)).map(lambda data: letter.encode() + data)


VALUES = st.recursive(
    st.one_of(
        *(fixed(*one) for one in SIZES.items()),
        st.builds(lambda letter, data: letter + wire.longstr(data), st.sampled_from([b"S", b"x"]), NAMES),
    ),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: b"A" + wire.longstr(b"".join(items)))
        | st.lists(st.tuples(NAMES, inner), max_size=3).map(lambda fields: b"F" + wire.table(*fields))
    ),
    max_leaves=6,
)
TABLES = st.lists(st.tuples(NAMES, VALUES), max_size=4).map(table_of)


def new_edit():
    edit = Edit(Catalog(), Placement(1))
    accounts.put_vhost(edit, Settings(), "/")
    return edit


def furnished(table, key=b"k"):
    edit = new_edit()
    topology.declare_exchange(edit, Exchange("/", "x", "direct", arguments=table))
    topology.declare_queue(edit, Queue("/", "q", arguments=table))
    topology.bind(edit, Binding("/", "x", "queue", "q", key, table))
    return edit


def export(edit):
    head, sections = exporting.export_all(edit.catalog, "cluster")
    # As it reaches the command, which may sort the keys.
    sent = msgspec.msgpack.encode(head | {name: list(rows) for name, rows in sections.items()})
    return json.loads(json.dumps(msgspec.msgpack.decode(sent), sort_keys=True, allow_nan=False))


def load(edit, document):
    return importing.import_documents(edit, Settings(), [documents.read(json.dumps(document).encode())])


def meaning(edit):
    vhost = edit.catalog.vhost("/")
    own = plain.queue_arguments(vhost.queues["q"]), vhost.exchanges["x"].arguments
    return list(map(topology.canonical_arguments, own)), list(vhost.bindings())


def check_round_trip(table, key=b"k"):
    original, fresh = furnished(table, key), new_edit()
    expected, document = meaning(original), export(original)
    for edit in (fresh, original):
        assert load(edit, document) == []
        assert meaning(edit) == expected


@seeded
@given(TABLES, NAMES)
def test_any_arguments_and_routing_key_come_back(table, key):
    check_round_trip(table, key)


def nested(depth):
    return b"V" if depth == 1 else b"F" + wire.table((b"a", nested(depth - 1)))


@pytest.mark.parametrize(
    "fields",
    [
        [(b"%060d" % number, b"b\1") for number in range(tables.ARGUMENT_VALUES_MAX)],
        [(b"a", b"x" + wire.longstr(b"\xff" * 100_000))],
        [(b"a", b"S" + wire.longstr(b"a" * 1_000_000))],
        [(b"a", nested(tables.TABLE_DEPTH_MAX))],
        [(b"x-dead-letter-exchange", b"S" + wire.longstr(b"\xff" * 255))],
        [(b"x-queue-type", b"V"), (b"x-max-length", b"T" + struct.pack(">Q", 5))],
    ],
    ids=["most values", "bytes", "larger than a frame", "deepest", "a name of bytes", "odd types"],
)
def test_arguments_at_their_limits_come_back(fields):
    check_round_trip(table_of(fields))


def test_what_json_holds_needs_no_bytes_beside_it():
    table = table_of([(b"z", b"I\0\0\0\1"), (b"a", b"S" + wire.longstr("é".encode())), (b"t", b"t\1")])
    assert "exact" not in json.dumps(export(furnished(table)))


def test_edited_arguments_beat_the_bytes_beside_them():
    document, fresh = export(furnished(table_of([(b"a", b"x" + wire.longstr(b"\xff"))]))), new_edit()
    document["queues"][0]["arguments"]["x-max-length"] = 5
    [warning] = load(fresh, document)
    assert "queues[0] 'q': `exact_arguments` is ignored" in warning
    assert plain.queue(fresh.catalog.vhost("/").queues["q"])["arguments"]["x-max-length"] == 5


def test_the_largest_timestamp_imports_without_its_bytes():
    edit = new_edit()
    load(edit, {"queues": [{"vhost": "/", "name": "q", "arguments": {"at": [2**64 - 1]}}]})
    assert export(edit)["queues"][0]["arguments"]["at"] == [2**64 - 1]


def test_a_headers_binding_of_bytes_and_a_timestamp_routes_after_an_import(tenant):
    fields = [(b"at", b"T" + b"\xff" * 8), (b"id", b"x" + wire.longstr(b"\xff\0"))]
    arguments, node = tables.decode(table_of(fields)), tenant.node
    client = node.wire(vhost=tenant.name, response=f"\0{tenant.name}\0secret")
    for method, options in ((commands.Queue.Declare, {}), (commands.Queue.Bind, {"exchange": "amq.headers"})):
        client.send(methods.encode(1, method, queue="q", arguments=arguments, **options))
        client.expect(*method.valid_responses)
    document = json.dumps(tenant.do("export_definitions")).encode()
    tenant.do("delete_queue", name="q")

    assert perform(node, "import_definitions", documents=[document], vhost=tenant.name) == []

    client.send(wire.publish("amq.headers", "", b"routed", wire.with_headers(*fields)))
    client.send(commands.Basic.Consume(queue="q"))
    assert client.until("Basic.ConsumeOk") == [] and client.expect("Basic.Deliver").body == b"routed"
