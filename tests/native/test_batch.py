import random

from broker.native.batch import Batch


def numbered(count):
    entries = Batch()
    for number in range(count):
        entries.add(b"", b"", b"\0\0", b"%d" % number)
    entries.stamp(0, 0, 0)
    return entries


def indexes(entries):
    return [entries.entry(position).log_index for position in range(len(entries))]


def test_entries_given_back_in_any_order_come_out_sorted():
    chance = random.Random(3)
    for _ in range(200):
        out, back, expected = numbered(60), Batch(), []
        for first in chance.sample(range(0, 60, 3), 20):
            part = Batch()
            out.take_indexes(part, first, first + chance.randint(1, 3))
            expected = sorted(expected + indexes(part))
            chance.choice((part.merge_later_into, part.merge_later_into, part.merge_into))(back)
            if chance.random() < 0.2:
                assert indexes(back.take(2)) == expected[:2]
                del expected[:2]
            elif chance.random() < 0.2:
                assert back.take_indexes(None, expected[-1] // 2, expected[-1]) == sum(
                    expected[-1] // 2 <= index < expected[-1] for index in expected
                )
                expected = [index for index in expected if not expected[-1] // 2 <= index < expected[-1]]
            assert len(back) == len(expected)
        assert indexes(back) == expected
        assert [back.body(position) for position in range(len(back))] == [b"%d" % one for one in expected]
