"""The ledger of delivery tags, a queue's consumers, and the timetable of delays."""

import heapq
import random

import pytest

from broker.amqp.errors import PreconditionFailed
from broker.front.ledger import Ledger
from broker.native.pageable import PageableMemory
from broker.queues import timetable
from broker.queues.consumers import Consumer, Consumers
from broker.queues.links import Subscribe


def spelled_out(runs):
    return {tag: (run.subscription, tag + run.offset) for run in runs for tag in range(run.first, run.end)}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("page_length", [4, 256])
def test_the_ledger_agrees_with_a_plain_dictionary(monkeypatch, seed, page_length):
    monkeypatch.setattr("broker.front.ledger.PAGE_LENGTH", page_length)
    rng, ledger, model, delivered, undone = random.Random(seed), Ledger(), {}, {"a": 0, "b": 0}, []
    for _ in range(1500):
        step, tag = rng.random(), rng.randrange(max(1, ledger.next_tag - 60), ledger.next_tag + 1)
        if step < 0.4:
            who, count = rng.choice("ab"), rng.randint(1, 6)
            first = ledger.add(who, delivered[who], count, 0)
            model |= {first + n: (who, delivered[who] + n) for n in range(count)}
            delivered[who] += count
        elif step < 0.45 and undone:
            model |= spelled_out(undone[-1:])
            ledger.put_back(undone.pop())
        elif tag not in model:
            with pytest.raises(PreconditionFailed, match=f"unknown delivery tag {tag}"):
                ledger.take(tag, tag + 1) if step < 0.9 else ledger.take_through(tag)
        elif step < 0.95:
            end = tag + rng.randint(1, 3)
            undone.append(held := ledger.take(tag, end))
            assert held.first == tag < held.end <= end
            assert spelled_out([held]) == {one: model.pop(one) for one in range(tag, held.end)}
        else:
            taken = list(spelled_out(ledger.take_through(tag)).items())
            assert taken == [(one, model.pop(one)) for one in sorted(model) if one <= tag]
        assert list(spelled_out(ledger).items()) == sorted(model.items())
    assert spelled_out(ledger.take_through(0)) == model


@pytest.mark.parametrize("single_active", [False, True])
def test_the_turn_is_always_with_the_highest_priority_that_has_room(single_active):
    rng, consumers, with_room = random.Random(1), Consumers(single_active, True), []
    for number in range(1500):
        members, step = list(consumers.members), rng.random()
        if step < 0.25 or not members:
            with_room.append(Consumer(None, Subscribe(0, number, False, priority=rng.randint(-2, 2)), None))
            consumers.add(with_room[-1], number + 1)
            continue
        consumer = rng.choice(members)
        with_room = [one for one in with_room if one is not consumer]
        if step < 0.5:
            consumers.remove(consumer)
        elif step < 0.75:
            consumer.window = 0
            consumers.rest(consumer)
        else:
            consumer.window = 1
            consumers.offer(consumer)
            with_room.append(consumer)
        if single_active:
            best = max(consumers.members, key=lambda one: one.priority, default=None)
            assert list(consumers.rotation) == ([best] if best in with_room else [])
        else:
            top = max((one.priority for one in with_room), default=None)
            assert set(consumers.rotation) == {one for one in with_room if one.priority == top}


def test_the_timetable_gives_places_in_order_of_time_then_place(monkeypatch):
    monkeypatch.setattr(timetable, "LOOSE_MAX", 16)
    rng, table, model = random.Random(1), timetable.Timetable(PageableMemory()), []
    for step in range(6000):
        if step < 3000 and rng.random() < 0.7:
            pair = (2**41 + rng.randrange(100), rng.getrandbits(64))
            table.add(*pair)
            heapq.heappush(model, pair)
        elif model:
            assert (table.first_due_ms, table.pop()) == heapq.heappop(model)
        assert len(table) == len(model)
    assert not table
