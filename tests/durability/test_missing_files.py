"""Store files that are gone when the node starts."""

import contextlib
import shutil

import pytest

from tests.management.conftest import PLUGINS, QUICK_SAMPLES, Api
from tests.support.node import Node
from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S, eventually

CONFIG = QUICK_SAMPLES + "msg_store_file_size_limit = 1000000"
IN_LAST_RDQ = range(198, 300)


@pytest.fixture(scope="module")
def intact_data(tmp_path_factory):
    """`large` has 300 messages in two .rdq files, and `small` has 400 in the journal."""
    node = Node(tmp_path_factory.mktemp("intact"), workers=1, config=CONFIG)
    with contextlib.closing(node):
        fill(node.start(), declare(node, "large"), range(300), size=5000)
        node.restart()
        eventually(lambda: list(node.data_dir.glob("msg_store_persistent/*.checkpoint")))
        fill(node, declare(node, "small"), range(400))
        node.stop()
    return node.data_dir


@pytest.fixture
def stopped(make_node, intact_data):
    node = make_node(workers=1, config=CONFIG, plugins=PLUGINS)
    shutil.copytree(intact_data, node.data_dir)
    return node


def remove_journal(node):
    for path in node.data_dir.glob("msg_store_persistent/*.journal"):
        path.unlink()


def remove_folder(node):
    shutil.rmtree(node.data_dir / "msg_store_persistent")


def errors(node):
    return "\n".join(line for line in node.log.splitlines() if "[error]" in line)


def refusal_of(node):
    assert node.launch().process.wait(PATIENCE_S) == 1
    (line,) = node.output.splitlines()
    return line


def losses_found(node):
    with Api(node) as api:
        kinds = ("store_incomplete", "messages_lost")
        return {one["kind"]: one for one in api.read("findings") if one["kind"] in kinds}


@pytest.mark.parametrize(
    ("remove", "lost"), [(remove_journal, {"small": 400}), (remove_folder, {"small": 400, "large": 300})]
)
def test_without_the_journal_a_node_starts_only_once_the_loss_is_accepted(stopped, remove, lost):
    remove(stopped)
    lines = [f"queue '{name}' in vhost '/' lost {count} messages" for name, count in lost.items()]

    for _ in range(2):
        refusal = refusal_of(stopped)
        assert f"It has lost {sum(lost.values())} messages" in refusal
        assert "leveretctl accept_message_loss" in refusal
    assert all(line in errors(stopped) for line in lines)
    accepted = stopped.ctl("accept_message_loss")
    assert all(line in accepted for line in lines)

    before = errors(stopped)
    fill(stopped.start(), "small", [7])
    assert numbers_of(drain(stopped.restart(cleanly=False), "small")) == [7]
    assert depth(stopped, "large") == 300 - lost.get("large", 0)
    assert errors(stopped) == before


def test_a_missing_body_file_is_a_finding_until_the_loss_is_accepted(stopped):
    path = max(stopped.data_dir.glob("msg_store_persistent/*.rdq"))
    path.unlink()
    line = f"queue 'large' in vhost '/' lost {len(IN_LAST_RDQ)} messages"

    stopped.start()

    assert line in errors(stopped)
    assert depth(stopped, "large") == IN_LAST_RDQ.start
    assert numbers_of(drain(stopped, "large")) == list(range(IN_LAST_RDQ.start))
    stopped.restart(cleanly=False)
    found = eventually(lambda: losses_found(stopped))
    assert line in found["messages_lost"]["summary"]
    assert path.name in found["store_incomplete"]["summary"]

    assert line in stopped.ctl("accept_message_loss")
    eventually(lambda: not losses_found(stopped))
    before = errors(stopped)
    assert "No loss" in stopped.restart(cleanly=False).ctl("accept_message_loss")
    assert errors(stopped) == before


def test_start_app_is_refused_like_a_start_and_reset_raises_no_alarm(stopped):
    stopped.start().ctl("stop_app")
    remove_folder(stopped)
    assert "It has lost 700 messages" in stopped.run("leveretctl", "start_app").stderr
    stopped.ctl("reset")
    before = errors(stopped)
    stopped.ctl("start_app")
    assert "No loss" in stopped.ctl("accept_message_loss")
    assert errors(stopped) == before


def test_a_folder_that_is_gone_after_a_crash_is_noticed(stopped):
    stopped.start().kill()
    remove_folder(stopped)
    assert "It has lost 700 messages" in refusal_of(stopped)
