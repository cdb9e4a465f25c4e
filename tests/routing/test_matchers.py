import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.amqp import tables
from broker.definitions.exchange_types.headers import MATCH_MODES, HeadersMatcher
from broker.definitions.exchange_types.topic import TopicMatcher
from broker.definitions.records import Binding
from tests.support.seeded import seeded


def binding(number, key=b"", arguments=None):
    return Binding("/", "exchange", "queue", str(number), key, tables.encode(arguments or {}))


def matched(matcher, key=b"", headers=None):
    return sorted(
        int(one.destination) for one in matcher.match(key, tables.decode(tables.encode(headers or {})))
    )


def holding(matcher, bindings, removed=()):
    for one in bindings:
        matcher.add(one)
    for number in removed:
        matcher.remove(bindings[number])
    return matcher


def fits(pattern, words):
    if pattern[:1] == ["#"]:
        return any(fits(pattern[1:], words[skipped:]) for skipped in range(len(words) + 1))
    if not (pattern and words):
        return pattern == words
    return pattern[0] in ("*", words[0]) and fits(pattern[1:], words[1:])


def split(key):
    return key.split(".") if key else []


keys = st.lists(st.sampled_from(["a", "b", "", "*", "#"]), max_size=4).map(".".join)


@seeded
@given(st.lists(keys, min_size=8, max_size=8), st.sets(st.integers(0, 7)), keys)
def test_topics_match_as_the_plain_rule_says(patterns, removed, key):
    matcher = holding(TopicMatcher(), [binding(n, one.encode()) for n, one in enumerate(patterns)], removed)
    expected = [n for n, one in enumerate(patterns) if n not in removed and fits(split(one), split(key))]
    assert matched(matcher, key.encode()) == expected


def test_a_pattern_of_many_hashes_does_not_backtrack():
    matcher = holding(TopicMatcher(), [binding(0, b"#.a." * 60 + b"b")])
    assert (matched(matcher, b"a." * 120 + b"a"), matched(matcher, b"a." * 120 + b"b")) == ([], [0])


headers = st.dictionaries(st.sampled_from(["a", "b", "x-c"]), st.sampled_from([None, 1, 2, "1"]))


def agrees(mode, wanted, present):
    counted = [name for name in wanted if "with-x" in mode or not name.startswith("x-")]
    met = [name in present and wanted[name] in (None, present[name]) for name in counted]
    return any(met) if mode.startswith("any") else all(met)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(MATCH_MODES), headers), min_size=6, max_size=6),
    st.sets(st.integers(0, 5)),
    headers,
)
def test_headers_match_as_the_plain_rule_says(rules, removed, present):
    bindings = [binding(n, arguments={"x-match": mode, **wanted}) for n, (mode, wanted) in enumerate(rules)]
    expected = [n for n, rule in enumerate(rules) if n not in removed and agrees(*rule, present)]
    assert matched(holding(HeadersMatcher(), bindings, removed), headers=present) == expected


@pytest.mark.parametrize(
    ("wanted", "present", "alike"),
    [
        (1, True, False),
        (1, 1.0, False),
        ([1], [True], False),
        ("x", b"x", True),
        ({"a": [1], "b": 2}, {"b": 2, "a": [1]}, True),
        (1, tables.Field("b", 1, b"b\x01"), True),
        (float("nan"), 1.0, False),
    ],
)
def test_header_values_are_compared_by_kind_and_not_by_width(wanted, present, alike):
    matcher = holding(HeadersMatcher(), [binding(0, arguments={"h": wanted})])
    assert bool(matched(matcher, headers={"h": present})) is alike
