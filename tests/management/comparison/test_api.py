"""The HTTP API beside a running RabbitMQ's."""

from fnmatch import fnmatchcase

from tests.management.comparison import expected
from tests.management.comparison.playing import PLUGINS, Player
from tests.support.comparing import Rules, differences
from tests.support.rabbitmq import RabbitMQ, slow_start


def compared(request, ours, theirs):
    if ours["status"] != theirs["status"]:
        return [f"{ours['status']} {ours['body']}, where RabbitMQ has {theirs['status']} {theirs['body']}"]
    rules, body, their_body = expected.RULES, ours["body"], theirs["body"]
    for glob, more in expected.EXCEPTIONS.items():
        rules = rules.plus(**more) if fnmatchcase(request, glob) else rules
    if ours["status"] >= "400" and not their_body:
        body = ""  # Leveret gives a reason for every refusal.
    elif ours["status"] >= "400" and "error" in their_body:
        # What was wrong with a request is said in plainer words. Other reasons may only go on.
        is_same = ours["status"].startswith("400") or body["reason"].startswith(their_body["reason"])
        body = body | {"reason": their_body["reason"]} if is_same else body
    return differences(body, their_body, rules) + differences(ours["headers"], theirs["headers"])


def unexplained(ours, theirs):
    found = {
        request: lines for request in theirs if (lines := compared(request, ours[request], theirs[request]))
    }
    for request, status in expected.DELIBERATE.items():
        if not found.pop(request, None) or not ours[request]["status"].startswith(str(status)):
            found[request] = [f"it was to differ, with the status {status}: {ours[request]}"]
    return found


@slow_start
def test_every_answer_is_rabbitmqs_but_for_known_differences(make_node, tmp_path):
    with RabbitMQ(tmp_path / "rabbitmq", plugins=PLUGINS) as rabbit:
        theirs = Player(rabbit).play()
    ours = Player(make_node(workers=2, plugins=PLUGINS)).play()
    found = unexplained(ours, theirs)
    assert not found, "\n".join(
        f"{request}\n    {line}" for request, lines in found.items() for line in lines
    )


def test_the_comparison_finds_missing_keys_other_types_and_other_values():
    theirs = {"a": 1, "pid": 7, "gc": 2, "rows": [{"b": True, "c": "x"}], "none": []}
    ours = {"a": 2, "pid": "7", "rows": [{"b": 1}], "none": {}, "own": 0}
    found = differences(ours, theirs, Rules().plus(absent="gc", varying="pid"))
    assert [line.split()[0].strip(":") for line in found] == ["a", "pid", "rows.b", "rows.c"]
