"""The index of de-duplication keys, and the memory that it can be paged out of."""

import itertools
import random

import pytest

from broker.native import pageable
from broker.native.batch import Batch
from broker.native.key_index import KeyIndex
from tests.support import wire


def entries(values, first_index=0):
    """A value is a type letter and its bytes, or None for no header."""
    made = Batch()
    for value in values:
        fields = [(b"other", b"S" + wire.longstr(b"key"))] + ([(b"key", value)] if value else [])
        made.add(b"", b"", wire.with_headers(*fields), b"")
    made.stamp(first_index, 0, 0)
    return made


def text(number):
    return b"S" + wire.longstr(b"%d" % number)


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_dictionary_in_memory_and_in_files(monkeypatch, tmp_path, seed):
    monkeypatch.setattr(pageable, "BLOCKS_IN_AN_EXTENT", 1)
    rng, memory, model, next_index = random.Random(seed), pageable.PageableMemory(), {}, 0
    keys = KeyIndex(b"key", memory)
    for _ in range(400):
        offered = [rng.randrange(200_000) for _ in range(200)]
        new = list(itertools.takewhile(lambda at: offered[at] not in model, range(200)))  # noqa: B023
        count = next((at for at in new if offered[at] in offered[:at]), len(new))
        assert keys.count_new(entries(map(text, offered)), 200) == count

        added = [number for number in dict.fromkeys(offered) if number not in model]
        keys.add(entries(map(text, added), next_index))
        model |= {number: next_index + at for at, number in enumerate(added)}
        next_index += len(added) + rng.choice([0, 0, 1000])
        if rng.random() < 0.3:
            first = rng.randrange(next_index)
            end = first + rng.randrange(500)
            if rng.random() < 0.5:
                keys.remove_range(first, end)
            else:
                keys.remove(entries([None] * (end - first), first))
            model = {number: index for number, index in model.items() if not first <= index < end}
        if rng.random() < 0.1:
            memory.page_out(tmp_path)
            memory.drop_cached()
        assert len(keys) == len(model)
    for number in rng.sample(range(200_000), 3000):
        found = keys.find(entries([text(number)]))
        assert (found and found.log_index) == model.get(number)
    for _ in range(100):
        memory.page_out(tmp_path)
    assert keys.resident_size == 0
    assert list(tmp_path.iterdir()) == []


def test_an_integer_is_the_same_key_in_any_width_and_a_void_is_none():
    keys = KeyIndex(b"key", pageable.PageableMemory())
    keys.add(entries([b"b\xff", b"B\x07", b"V", None]))
    same = [b"s\xff\xff", b"I" + b"\xff" * 4, b"l" + b"\xff" * 8, b"u\0\7", b"L" + (7).to_bytes(8)]
    other = [b"B\xff", b"i" + b"\xff" * 4, text(7), b"T" + (7).to_bytes(8), b"V", None]
    assert [keys.find(entries([value])).log_index for value in same] == [0, 0, 0, 1, 1]
    assert [keys.find(entries([value])) for value in other] == [None] * len(other)


def test_keys_that_come_and_go_take_no_more_memory():
    keys = KeyIndex(b"key", pageable.PageableMemory())
    keys.add(entries([text(-1)], 10**9))
    for first in range(0, 50_000, 50):
        passing = entries(map(text, range(first, first + 50)), first)
        keys.add(passing)
        keys.remove(passing)
    assert (len(keys), keys.resident_size) == (1, 4096)
