import random

from broker.definitions import groups


def test_groups_behave_as_ordered_sets_that_vanish_when_empty():
    rng, actual, model = random.Random(1), {}, {key: {} for key in "abc"}
    for _ in range(2000):
        key, member = rng.choice("abc"), rng.randrange(3)
        if rng.random() < 0.45:
            groups.add(actual, key, member)
            model[key][member] = None
        else:
            groups.discard(actual, key, member)
            model[key].pop(member, None)
        assert {k: list(v) for k, v in actual.items()} == {k: list(v) for k, v in model.items() if v}
