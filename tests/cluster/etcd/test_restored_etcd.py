"""An etcd that is put back to an older backup, between starts or under running nodes."""

import json
import shutil
import signal

import pytest

from tests.cluster.operating import refusal, refused_start
from tests.cluster.outside_etcd import OutsideEtcd
from tests.cluster.queue_rows import await_in_sync, perform
from tests.support.traffic import declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

NUMBERS = list(range(20))


class RestorableEtcd(OutsideEtcd):
    def back_up(self, name):
        self.freeze(0)
        shutil.copytree(self.directory / "m0", self.directory / name)
        self.processes[0].send_signal(signal.SIGCONT)

    def restore(self, name):
        self.kill(0)
        shutil.rmtree(self.directory / "m0")
        shutil.copytree(self.directory / name, self.directory / "m0")
        self.launch(0)
        self.wait()


@pytest.fixture
def etcd(tmp_path, etcd_binary):
    with RestorableEtcd(tmp_path) as running:
        yield running


@pytest.fixture
def cluster(make_cluster, etcd):
    return make_cluster(2, workers=1, config=f"cluster.etcd.endpoints.1 = {etcd.urls[0]}")


def filled(node, name, **arguments):
    fill(node, declare(node, name, **arguments), NUMBERS)


def queues(node):
    return set(node.ctl("list_queues", "-s", "name").split())


def copies(node):
    return list(node.data_dir.glob("set-aside/*-restore-*"))


def position(node):
    return json.loads((node.data_dir / "etcd-revision.json").read_text())


def test_a_start_on_an_older_etcd_is_refused_and_a_forced_one_sets_the_messages_aside(cluster, etcd):
    first, second = cluster
    second.stop()
    filled(first, "known")
    etcd.back_up("older")
    filled(first, "forgotten")
    first.kill()
    etcd.back_up("later")
    etcd.restore("older")

    assert "etcd went back" in refused_start(first)
    assert not copies(first)

    first.ctl("force_boot")
    first.start()
    [copy] = copies(first)
    assert str(copy) in first.log
    assert queues(first) == {"known"}
    assert unknown(first) == {"forgotten": 20}
    assert numbers_of(drain(first, "known")) == NUMBERS

    first.stop()
    etcd.restore("later")
    shutil.rmtree(first.data_dir / "msg_store_persistent")
    shutil.copytree(copy, first.data_dir, dirs_exist_ok=True)
    assert numbers_of(drain(first.start(), "forgotten")) == NUMBERS


def test_a_restore_is_noticed_after_another_node_has_raised_the_revision_again(cluster, etcd):
    first, second = cluster
    second.stop()
    etcd.back_up("older")
    filled(first, "forgotten")
    eventually(lambda: position(first)["stamp"] > position(first)["head"])
    first.kill()
    etcd.back_up("later")
    etcd.restore("older")
    second.start()
    eventually(lambda: declare(second) and position(second)["head"] > position(first)["revision"])

    assert "etcd went back" in refused_start(first)

    second.kill()
    etcd.restore("later")
    assert numbers_of(drain(first.start(), "forgotten")) == NUMBERS
    assert not copies(first)


def test_running_nodes_stop_serving_an_older_etcd_until_each_is_forced(cluster, etcd):
    first, second = cluster
    filled(first, "quorum", queue_type="quorum")
    etcd.back_up("older")
    for command in ("drain", "revive"):  # The older etcd names another leader than the replicas do.
        first.ctl(command)
    fill(second, "quorum", [20, 21])
    filled(second, "forgotten")

    etcd.restore("older")

    for node in cluster:
        eventually(lambda node=node: "The application stops: etcd went back" in node.log)
        assert "force_boot" in refusal(node, "start_app")
    for node in cluster:
        node.ctl("force_boot")
        node.ctl("start_app")
        assert len(copies(node)) == 1
    assert queues(second) == {"quorum"}
    assert numbers_of(drain(second, "quorum")) == [*NUMBERS, 20, 21]
    filled(first, "forgotten")
    assert numbers_of(drain(second, "forgotten")) == NUMBERS


def test_an_older_copy_of_a_nodes_own_etcd_is_refused_too(make_cluster, tmp_path):
    disc, ram = make_cluster(2, ram=1, workers=1)
    ram.stop()
    disc.stop()
    own, older, later = disc.data_dir / "etcd", tmp_path / "older", tmp_path / "later"
    shutil.copytree(own, older)
    filled(disc.start(), "forgotten")
    disc.stop()
    own.rename(later)
    older.rename(own)

    assert "etcd went back" in refused_start(disc)

    shutil.rmtree(own)
    later.rename(own)
    assert numbers_of(drain(disc.start(), "forgotten")) == NUMBERS


def unknown(node):
    return {one["name"]: one["messages"] for one in perform(node, "list_unknown_queues")}


def test_a_queue_that_was_deleted_while_a_node_was_down_is_not_unknown_to_it(cluster):
    first, second = cluster
    filled(first, "deleted", queue_type="quorum")
    first.kill()
    second.ctl("delete_queue", "deleted")

    assert not unknown(first.start())


def test_the_queues_of_a_restore_that_went_unnoticed_are_kept_and_can_be_declared_again(cluster, etcd):
    first, second = cluster
    etcd.back_up("older")
    filled(first, "lone")
    filled(first, "quorum", queue_type="quorum")
    for node in cluster:
        node.kill()
        (node.data_dir / "etcd-revision.json").unlink()  # The first release has none.
    etcd.restore("older")

    cluster.start()

    assert unknown(first) == {"lone": 20, "quorum": 20}
    assert unknown(second.restart()) == {"quorum": 20}
    first.ctl("stop_app")
    first.ctl("restore_unknown_queues")
    first.ctl("start_app")
    await_in_sync(first, "quorum", *cluster)
    for name in ("lone", "quorum"):
        assert numbers_of(drain(second, name)) == NUMBERS
    assert not unknown(first) | unknown(second)
