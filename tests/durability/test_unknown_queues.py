"""Definitions that are older than the message store."""

import json
import shutil

import pytest

from tests.cluster.audit import stored
from tests.cluster.operating import refusal
from tests.cluster.queue_rows import perform, queue_names
from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

NUMBERS = list(range(20))


def unknown(node):
    listed = json.loads(node.ctl("list_unknown_queues", "--formatter", "json"))
    return {row["name"]: row["messages"] for row in listed}


def findings(node):
    return [one for one in perform(node, "list_findings") or [] if one["kind"] == "unknown_queues"]


def has_delivered_mark(node, queue):
    """It is no message, and must not be counted as one."""
    return any(log % 256 == 255 for log, _ in stored(node, queue, with_mark=True))


def back_up(node, name):
    shutil.copy(node.data_dir / "definitions.sqlite", node.directory / name)


def put_back(node, name):
    for path in node.data_dir.glob("definitions.sqlite*"):
        path.unlink()
    shutil.copy(node.directory / name, node.data_dir / "definitions.sqlite")


@pytest.fixture
def node(make_node):
    """Stopped, with definitions that know the queue `known`, and not `forgotten`."""
    node = make_node(workers=1, plugins="rabbitmq_management").start()
    fill(node, declare(node, "known"), NUMBERS)
    node.ctl("stop_app")
    back_up(node, "older")
    node.ctl("start_app")
    declare(node, "empty")
    queue = declare(node, "forgotten", max_priority=3)
    fill(node, queue, NUMBERS, lambda number: 5000 if number % 2 else 50, priority=2)
    eventually(lambda: has_delivered_mark(node, queue))
    node.stop()
    back_up(node, "later")
    put_back(node, "older")
    return node


def test_they_are_reported_and_kept_until_the_later_definitions_are_back(node):
    node.start()

    assert "queue 'forgotten' in vhost '/' (20 messages)" in node.log
    [finding] = eventually(lambda: findings(node))
    assert "'forgotten'" in finding["summary"]
    assert queue_names(node) == {"known"}
    assert numbers_of(drain(node, "known")) == NUMBERS
    node.kill_children("msg_store_persistent")
    fill(node, "known", range(2000), 20_000)  # So that the store trims and merges around them.
    drain(node, "known")
    assert unknown(node.restart(cleanly=False)) == {"forgotten": 20}

    node.stop()
    put_back(node, "later")
    assert numbers_of(drain(node.start(), "forgotten")) == NUMBERS
    assert not unknown(node)


def test_they_can_be_restored_beside_a_queue_that_has_taken_their_name(node):
    fill(node.start(), declare(node, "forgotten"), [99])
    assert "stop_app" in refusal(node, "restore_unknown_queues")
    node.stop()

    assert "since its name is taken" in node.ctl("restore_unknown_queues")

    [restored] = queue_names(node.start()) - {"known", "forgotten"}
    assert restored.startswith("forgotten.restored-")
    assert numbers_of(drain(node, restored)) == NUMBERS
    assert numbers_of(drain(node, "forgotten")) == [99]
    assert not unknown(node)


def test_only_the_operator_deletes_them(node):
    node.ctl("accept_message_loss")
    node.start()
    eventually(lambda: findings(node))

    assert "'forgotten'" in node.ctl("delete_unknown_queues")

    eventually(lambda: not findings(node))
    node.stop()
    put_back(node, "later")
    assert depth(node.start(), "forgotten") == 0


def test_without_their_names_they_are_kept_all_the_same(node):
    (node.data_dir / "queue-names.sqlite").write_bytes(b"torn" * 1024)

    assert list(unknown(node.start()).values()) == [20]

    node.stop()
    assert "stays unknown" in node.run("leveretctl", "restore_unknown_queues").stderr
    put_back(node, "later")
    assert numbers_of(drain(node.start(), "forgotten")) == NUMBERS


def test_a_queue_whose_deletion_the_store_never_heard_of_is_not_unknown(make_node):
    node = make_node(workers=1).start()
    fill(node, declare(node, "deleted"), NUMBERS)
    node.children()["msg_store_persistent"].suspend()
    perform(node, "delete_queue", vhost="/", name="deleted")

    assert not unknown(node.restart(cleanly=False))
    assert "not defined" not in node.log
