import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.config.errors import ConfigError
from broker.config.terms import Atom, Binary, format_term, parse_file


@pytest.mark.parametrize(
    ("text", "term"),
    [
        ("-16#fF", -255),
        ("1_000", 1000),
        ("2.5e3", 2500.0),
        ("$a", 97),
        ("$\\n", 10),
        ('"a" % comment\n "b"', "ab"),
        ('"\\x41\\101\\x{e4}\\s\\^a\\q"', "AAä \x01q"),
        ('<<"ä"/utf8, 33, "x">>', "ä!x"),
        ("<<>>", ""),
        ("rabbit@host", "rabbit@host"),
        ("fun m:f/1", "fun m:f/1"),
        ("#{a => {1, []}}", [("a", (1, []))]),
    ],
)
def test_literals(text, term):
    assert parse_file(text + ".", "f") == term


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a\nb].", "f:2: syntax error: expected ',' or ']', not a word"),
        ("[a,\n{b, c].", "f:2: syntax error: expected ',' or '}', not ']'"),
        ('[\n"open\n\n].', 'f:2: syntax error: the " that opens here is never closed'),
        ("[a\n\n\n", "f:1: syntax error: expected ',' or ']', but the text ends"),
        ("[].\n[].", "f:2: syntax error: expected nothing after the full stop"),
        ("[PLAIN].", "capital letter needs quotes"),
        ("2#3.", "digits that its base does not"),
        ('"\\xZ".', "names no character"),
        pytest.param("[" * 100_000, "nested more than 64 deep", id="deep"),
        pytest.param("9" * 100_000, "longer than 100 characters", id="long"),
    ],
)
def test_syntax_errors(text, message):
    with pytest.raises(ConfigError) as refusal:
        parse_file(text, "f")
    assert message in str(refusal.value)


SCALARS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
TERMS = st.recursive(
    SCALARS | st.text().map(Atom) | st.text().map(Binary),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(TERMS)
def test_a_printed_term_is_one_line_that_reads_back(term):
    text = format_term(term)
    assert text.isprintable()
    assert parse_file(text + ".", "f") == term
    assert format_term(parse_file(text + ".", "f")) == text


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(st.sampled_from([*"[]{},.\"'\\$#%\n aZx019-_/", "<<", ">>", "=>", "#{", "/utf8"]), max_size=12)
)
def test_any_text_parses_or_is_refused_with_its_line(pieces):
    try:
        parse_file("".join(pieces), "f")
    except ConfigError as error:
        assert str(error).split(":")[1].isdigit()
