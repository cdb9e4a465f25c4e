"""Each membership command is killed at each of its steps, and must come out done or undone."""

import itertools
import os
from pathlib import Path

import pytest

from broker.calls import operation_client
from broker.cluster.errors import NotReady
from broker.config.environment import control_socket_path
from tests.cluster.operating import has_message, membership, names, refused_start, store_message
from tests.support.waiting import PATIENCE_S, eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
# The one moment at which the last of two voters may not have stored that it is alone.
JUST_AFTER_REMOVAL = 1
_PATH = [str(Path(__file__).parent / "crashing"), *filter(None, [os.environ.get("PYTHONPATH")])]


@pytest.fixture
def make(make_cluster):
    env = {"PYTHONPATH": os.pathsep.join(_PATH)}
    return lambda size, **options: make_cluster(size, workers=1, env=env, **options)


def ask(node, operation, **arguments):
    """As leveretctl does, without the cost of starting it hundreds of times."""
    return operation_client.perform(control_socket_path(node.name), operation, arguments, 4 * PATIENCE_S)


def vhosts(node):
    return {row["name"] for row in ask(node, "list_vhosts")}


def was_killed(victim, step, node, operation, **arguments):
    """Asks `node`. False once the operation has fewer steps, and so succeeds."""
    counter = victim.directory / "steps-left"
    counter.write_text(str(step))
    try:
        ask(node, operation, **arguments)
    except (OSError, NotReady):
        if counter.exists():
            raise
    if counter.exists():
        counter.unlink()
        assert step > 1, "no step was counted"
        return False
    victim.process.wait(PATIENCE_S)
    return True


def settles(nodes, voters):
    def has_settled():
        status = ask(nodes[0], "cluster_status")
        listed = sorted(status["disk_nodes"] + status["ram_nodes"])
        return listed == names(*nodes) and status["etcd"]["voters"] == status["etcd"]["answering"] == names(
            *voters
        )

    eventually(has_settled, 60)


def rejoin(node, target):
    """It is left as after stop_app."""
    ask(node, "stop_app")
    ask(node, "reset")
    ask(node, "join_cluster", target=target.name)


def test_a_killed_founder_keeps_its_messages(make):
    cluster = make(1)
    founder, joiner = cluster[0], cluster.new_node(workers=1).start()
    store_message(founder, "early")
    ask(joiner, "stop_app")
    for step in itertools.count():
        store_message(founder, f"step-{step}")
        owner = founder.channel()
        owner.queue_declare("private", exclusive=True)
        owner.queue_declare("transient")
        if not was_killed(founder, step, joiner, "join_cluster", target=founder.name, node_type="ram"):
            break
        assert has_message(founder.start(), "early")
        assert not membership(joiner)
        # What a crash takes from any node is gone, whichever side of the founding it fell on.
        stored = {"early", *(f"step-{earlier}" for earlier in range(step + 1))}
        assert {row["name"] for row in ask(founder, "list_queues")} == stored
        assert all(has_message(founder, queue) for queue in stored)
    assert has_message(founder, "early")
    owner.queue_declare("private", passive=True)
    settles([founder, joiner], [founder])


def test_a_killed_join_is_finished(make):
    target, node = make(2)
    ask(target, "put_vhost", name="theirs")
    for step in itertools.count():
        ask(node, "stop_app")
        ask(node, "reset")
        store_message(node.restart(), "mine")
        ask(node, "stop_app")
        if not was_killed(node, step, node, "join_cluster", target=target.name):
            break
        assert vhosts(node.start()) == {"/", "theirs"}
        assert len(list(node.data_dir.glob("set-aside/*/msg_store_persistent"))) == step + 2
        settles([target, node], [target, node])


def test_a_killed_reset_is_finished(make):
    other, node = make(2)
    ask(other, "put_vhost", name="theirs")
    ask(node, "stop_app")
    for step in itertools.count():
        if not was_killed(node, step, node, "reset"):
            break
        assert vhosts(node.start()) == {"/"}
        settles([other], [other])
        rejoin(node, other)


@pytest.mark.parametrize(("before", "after"), [("ram", "disc"), ("disc", "ram")])
def test_a_killed_change_of_type_is_finished(make, before, after):
    other, node = make(2)
    store_message(node, "untouched")
    for step in itertools.count():
        ask(node, "stop_app")
        ask(node, "change_cluster_node_type", node_type=before)
        if not was_killed(node, step, node, "change_cluster_node_type", node_type=after):
            break
        assert has_message(node.start(), "untouched")
        settles([other, node], [other, node] if after == "disc" else [other])


def test_a_killed_forget_is_finished(make):
    node, other = cluster = make(2, config="cluster.force_boot_wait = 0")
    for step in itertools.count():
        store_message(other, "only-there")
        ask(other, "stop_app")
        if not was_killed(node, step, node, "forget_cluster_node", target=other.name):
            break
        node.launch()
        eventually(lambda: "is running as" in node.output or "is waiting" in node.output)
        if step == JUST_AFTER_REMOVAL and not ask(node, "ping")["running"]:
            eventually(lambda: not cluster.etcd_process(other))
            ask(node, "force_boot")
        eventually(lambda: "is running as" in node.output)
        settles([node], [node])
        eventually(lambda: node.ctl("list_queues", "-s") == "")
        rejoin(other, node)
        other.restart()


def test_a_killed_forced_recovery_can_be_run_again(make):
    node, other = make(2)
    store_message(node, "safe")
    for step in itertools.count():
        ask(node, "stop_app")
        other.kill()
        if not was_killed(node, step, node, "forget_cluster_node", target=other.name, offline=True):
            break
        again = node.run("leveretctl", "forget_cluster_node", "--offline", other.name)
        assert again.returncode == 0 or "has no node" in again.stderr, again.stderr
        assert has_message(node.start(), "safe")
        settles([node], [node])
        assert "recovered by force" in refused_start(other)
        other.ctl("reset")
        rejoin(other.start(), node)


def test_a_killed_return_after_a_forced_boot_is_finished(make):
    forced, node = cluster = make(2, config="cluster.force_boot_wait = 0")
    for step in itertools.count():
        ask(node, "stop_app")
        ask(forced, "stop_app")
        with cluster.frozen(node):
            ask(forced, "force_boot")
            forced.restart()
        assert membership(forced)["generation"].startswith(f"{step + 2}-")
        if not was_killed(node, step, node, "update_cluster_nodes", target=forced.name):
            break
        node.start()
        settles([forced, node], [forced, node])


def test_a_killed_rename_can_be_run_again(make):
    other, node = make(2)
    store_message(node, "renamed")
    for step in itertools.count():
        new = f"n{step}-{node.port}@{'localhost' if step % 2 else '127.0.0.1'}"
        ask(node, "stop_app")
        if not was_killed(node, step, node, "rename_cluster_node", names=[(node.name, new)]):
            break
        node.ctl("rename_cluster_node", node.name, new)
        node.name = node.env["RABBITMQ_NODENAME"] = new
        assert has_message(node.start(), "renamed")
        settles([other, node], [other, node])
