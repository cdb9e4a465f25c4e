"""The C that rewrites runs of messages, against Python's own reading of their properties."""

import itertools
import random
import struct

import pytest

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.native import relaying
from broker.native.batch import DEAD_LETTER, EXPIRES, Batch
from broker.routing.delay import delay_ms, delays_ms
from tests.support import wire

NAMES = relaying.header_names("a", "x-delay")
INTEGERS = [
    letter.encode() + struct.pack(">" + code, number)
    for letter, code in zip("bBsuIilL", "bBhHiIqq", strict=True)
    for number in (0, 100, -3 if code.islower() else 256 ** struct.calcsize(code) - 1)
]
OTHERS = [
    b"V",
    b"t\1",
    b"S" + wire.longstr(b"250"),
    b"S" + wire.longstr(b"z" * 3000),
    b"d" + struct.pack(">d", 7.6),
]
EXTREMES = [b"l" + struct.pack(">q", number) for number in (-(2**63), 2**63 - 1)]


def random_messages(seed, values=(*INTEGERS, *OTHERS, *EXTREMES)):
    """Each part changes only now and then, so that there are runs."""
    rng, messages = random.Random(seed), Batch()
    choices = {
        "key": lambda: rng.choice([b"", b"k", b"k" * 255]),
        "content_type": lambda: rng.choice([None, b"text"]),
        "expiration": lambda: rng.choice([None, b"10", b"20"]),
        "message_id": lambda: rng.choice([None, b"1", b"2"]),
        "headers": lambda: rng.choice(
            [
                None,
                wire.table(
                    *((rng.choice([b"a", b"ab", b"", b"x-delay"]), rng.choice(values)) for _ in "123")
                )[4:],
                b"",
            ]
        ),
    }
    parts = {name: choose() for name, choose in choices.items()}
    for number in range(300):
        name = rng.choice(list(choices))
        parts[name] = choices[name]()
        properties = Properties()
        properties.values = dict(parts)
        messages.add(b"x", parts["key"], properties.encode(), b"%d" % number)
    return messages


def seen(envelope):
    properties = Properties(envelope.properties)
    named = {
        name: bytes(one.encoded) for name, one in properties.headers().items() if name in ("a", "x-delay")
    }
    return envelope.exchange, envelope.key, envelope.flags, properties.values.get("expiration"), named


@pytest.mark.parametrize("seed", range(10))
def test_a_run_has_only_messages_that_are_alike_and_all_of_them(seed):
    messages = random_messages(seed)
    runs = list(relaying.like_runs(messages, 5, 290, NAMES))

    assert [at for first, count, _ in runs for at in range(first, first + count)] == list(range(5, 290))
    assert all(one[2] != next_one[2] for one, next_one in itertools.pairwise(runs))
    assert len(runs) < 200
    for first, count, abridged in runs:
        for at in range(first, first + count):
            assert seen(messages.envelope(at)) == seen(relaying.envelope_of(abridged))


@pytest.mark.parametrize("seed", range(10))
def test_a_splice_changes_what_it_names_and_nothing_else(seed):
    before, after, fields = random_messages(seed), random_messages(seed), tables.encode({"a": "new"})
    relaying.splice(
        after, 1, 298, NAMES, fields, route=(b"to", b""), keeps_expiration=False, flags=DEAD_LETTER
    )

    assert [after.envelope(at) for at in (0, 299)] == [before.envelope(at) for at in (0, 299)]
    for at in range(1, 299):
        old, new = (Properties(one.envelope(at).properties) for one in (before, after))
        kept = {name: one for name, one in old.headers().items() if name not in ("a", "x-delay")}
        assert tables.encode(new.headers()) == tables.encode(kept) + fields
        del new.values["headers"]
        assert new.values == {
            name: one for name, one in old.values.items() if name not in ("headers", "expiration")
        }
        assert after.envelope(at)[:2] == (b"to", b"")
        assert after.envelope(at).flags == before.envelope(at).flags & ~EXPIRES | DEAD_LETTER
        assert after.body(at) == b"%d" % at


@pytest.mark.parametrize("seed", range(10))
def test_delays_are_read_and_written_as_the_rule_reads_one(seed):
    messages = random_messages(seed)

    def headers():
        return [Properties(messages.envelope(at).properties).headers() for at in range(3, 300)]

    before = [seen(messages.envelope(at))[:4] for at in range(300)]
    assert delays_ms(messages, 3, 300) == list(map(delay_ms, headers()))
    relaying.set_header_integers(messages, 3, b"x-delay", [-number for number in range(297)])
    assert [one["x-delay"].value for one in headers()] == [-number for number in range(297)]
    assert [seen(messages.envelope(at))[:4] for at in range(300)] == before


def test_entries_are_picked_in_the_order_asked_and_missing_ones_left_out():
    messages = random_messages(0)
    messages.stamp(1000, 0, 77)

    indexes, times, sizes, _ = relaying.columns(picked := relaying.pick(messages, [1007, 5, 1002, 2000]))

    assert (indexes, times, sum(sizes)) == ([1007, 1002], [77, 77], picked.size)
    assert [picked.body(0), picked.body(1)] == [b"7", b"2"]
