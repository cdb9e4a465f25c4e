"""Patterns give Erlang's answers, within a bound."""

import random
import subprocess

import pytest

from broker import pcre
from broker.pcre import matching
from tests.support.rabbitmq import ONE_QUIET_SCHEDULER, rabbitmq_prefix

# Reads names and patterns in hex, and prints for each pattern a digit for each name, or "refused".
ASK_ERLANG = """
    Read = fun() -> string:split(string:chomp(io:get_line("")), ",", all) end,
    [Names, Patterns] = [[binary:decode_hex(list_to_binary(Hex)) || Hex <- Read()] || _ <- [1, 2]],
    Digit = fun(match) -> $1; (nomatch) -> $0 end,
    Answers = fun(Pattern) -> case re:compile(Pattern) of
        {ok, Code} -> [Digit(re:run(Name, Code, [{capture, none}])) || Name <- Names];
        _ -> "refused"
    end end,
    [io:format("~s~n", [Answers(Pattern)]) || Pattern <- Patterns], halt().
"""
NAMES = [
    "", "a", "b", "ab", "aab", "aaa", "A", "a.b", "a-b", "a_b", "a b", "a\n", "a\nb", "7", "a7", "-",
    "]", "orders", "Orders", "payroll", "orders{e}", "amq.gen-Zx_9", "amq.default", "a{,2}", "a{ 1}",
    "y", "z", "B", "café", "CAFÉ", "crêpe", "über", "õ", "队列", "очередь", "٣", "a\u00a0b",
    "\U0001f407",
]  # fmt: skip
WRITTEN_BY_PEOPLE = [
    "", ".*", "^$", r"^\w+$", r"^[\w-.]+$", r"^[\w.-]+$", r"^[a-z-\d]+$", r"[.-\w]", r"^(?!amq\.).*",
    "^(?:orders){e}$", r"^\Qa.b\E$", r"\Qa.", r"^(amq\.gen.*|amq\.default)$", "(?i)^orders$",
    "(?i)café", "^.{4}$", "^.{5}$", "^caf.$", "^caf[é]$", r"^caf\xc3\xa9$", r"\x{61}", r"\u0061",
    r"\x", r"\y", r"^\C$", "^a{,2}$", "^a{ 1}$", "^a{2,}b", r"a\Z", r"a\z", "a$", r"\bpe", r"\Bpe",
    r"a\sb", r"a\h?.b", r"^\d$", r"(*UTF8)^caf\w$", r"(*UTF8)(*UCP)^\w+$", r"(*UCP)^\w+$",
    r"(*UTF8)^[\W]+$", r"(*UTF8)^caf.$", r"\p{Lu}", "[[:<:]]b", "a[[:>:]]", r"(?<n>a)\k<n>",
    r"(?P<n>a)(?P=n)", r"(a)\g{-1}", "a++b", "(?>a*)a", "(?|(a)|(b))", "(?x) ^a # [ \n \\w",
    r"(?#[)\w", "[]]", "[^]]", r"[\Q]\E]", "*", "(", "[a", "a**", "(?V1)a", "(?<=a+)b", "[[a]--[b]]",
    "[a&&b]", r"\N{DIGIT ONE}", r"\p{IsAlpha}", r"\mz", "^{username}-.*", "[:alpha:]", "\\",
]  # fmt: skip
POSIX_CLASSES = "alpha lower upper alnum word punct graph print cntrl space blank digit xdigit ascii"
PIECES = [
    "a", "b", "é", "-", ".", r"\.", "^", "$", "|", "*", "+", "?", "{2}", "{,2}", "(a|b)", "(?!a)",
    "(?<!a)", r"\w", r"\W", r"\d", r"\S", r"(?:\b)", r"(?:\B)", r"\Q.-\E", r"\z", r"\i", "[", "[",
    "[^", "]", "]", "]", "[:alpha:]", "[:^punct:]",
]  # fmt: skip


def differences_from_erlang(patterns, names):
    lines = [",".join(one.encode(errors="surrogateescape").hex() for one in row) for row in (names, patterns)]
    command = [rabbitmq_prefix() / "bin/erl", *ONE_QUIET_SCHEDULER.split(), "-noshell", "-eval", ASK_ERLANG]
    theirs = subprocess.run(
        command, input="\n".join(lines) + "\n", capture_output=True, text=True, check=True
    )
    ours = [
        "refused" if pcre.problem(pattern) else "".join(str(int(pcre.matches(pattern, one))) for one in names)
        for pattern in patterns
    ]
    return [row for row in zip(patterns, ours, theirs.stdout.split(), strict=True) if row[1] != row[2]]


def test_written_and_generated_patterns_get_erlangs_answers():
    chance = random.Random(1)
    generated = ["".join(chance.choices(PIECES, k=chance.randint(1, 7))) for _ in range(5000)]
    assert differences_from_erlang(WRITTEN_BY_PEOPLE + generated, NAMES) == []


def test_every_byte_is_in_the_classes_that_erlang_puts_it_in():
    classes = [f"[:{sign}{name}:]" for name in POSIX_CLASSES.split() for sign in ("", "^")]
    escapes = ["\\" + letter for letter in "wWdDsShHvV"]
    patterns = [
        *escapes,
        r"\b",
        r"\B",
        *(f"[{sign}{one}]" for one in classes + escapes for sign in ("", "^")),
    ]
    names = [bytes([byte]).decode(errors="surrogateescape") for byte in range(256)]
    assert differences_from_erlang(patterns, names) == []


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        (r"^\w+$", "café", False),
        (r"^\w+$", "crêpe", True),
        ("^(?:orders){e}$", "payroll", False),
        (r"^\Qa.b\E$", "a.b", True),
        (r"^[\w-.]+$", "a-b.c", True),
    ],
)
def test_a_pattern_is_pcre_on_bytes(pattern, name, expected):
    assert pcre.problem(pattern) is None
    assert pcre.matches(pattern, name) is expected


@pytest.mark.parametrize("own_limit", ["", "(*LIMIT_MATCH=4000000000)"])
def test_a_name_that_runs_out_of_steps_changes_no_other_names_answer(own_limit, caplog):
    pattern = own_limit + "^(?:(a|aa)+b|a*!)"
    names = ["a" * length + "!" for length in range(1, 60)]
    answers = [pcre.matches(pattern, name) for name in names]
    assert answers == sorted(answers, reverse=True)
    assert answers[15] and not answers[-1]
    assert [pcre.matches(pattern, name) for name in names] == answers
    assert len(caplog.records) == 1


def test_a_list_of_names_as_long_as_a_pattern_may_be_matches_its_last():
    names = [f"q{number:04}" for number in range(matching.LENGTH_MAX // 6 - 1)]
    assert pcre.matches(f"^({'|'.join(names)})$", names[-1])
    assert pcre.matches("|".join(names), "x" * 200 + names[-1])


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a" * 16_385, "longer than"),
        ("((a{999}){999}){999}", "too large"),
        ("(" * 999, "nested"),
        ("a\0", "NUL"),
    ],
)
def test_a_pattern_past_a_limit_is_refused_with_the_cause(pattern, cause):
    assert cause in pcre.problem(pattern)
    assert not pcre.matches(pattern, "a")


def test_whatever_a_pattern_matches_begins_with_its_prefix():
    chance = random.Random(2)
    patterns = ["^" + "".join(chance.choices(["a", "b", r"\.", *PIECES], k=4)) for _ in range(5000)]
    found = [(one, name) for one in patterns if pcre.prefix(one) for name in NAMES if pcre.matches(one, name)]
    assert found and all(name.startswith(pcre.prefix(pattern)) for pattern, name in found)
    assert pcre.prefix(r"^team\.jobs?") == "team.job"


def test_escaped_text_matches_only_itself():
    text = "".join(map(chr, range(300))) + r"\E{,2}"
    assert pcre.matches(rf"^{pcre.escape(text)}\z", text)
    assert not pcre.matches(pcre.escape("a.b"), "a-b")
