import contextlib

import pytest

from tests.cluster.audit import Audit, declare_quorum
from tests.cluster.operating import names, refusal, refused_start
from tests.cluster.queue_rows import await_in_sync
from tests.support.traffic import declare, drain, numbers_of
from tests.support.waiting import eventually
from tests.upgrade import mixed
from tests.upgrade.contents import ACKED, BACKLOG, CONFIG, PLUGINS, Contents

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(600)]

PAUSE_S = 0.2  # Between each publisher's bursts. More load would leave the nodes no processor.
DEPTHS = dict.fromkeys(("classic", "lazy", "quorum", "mirrored"), len(BACKLOG) - len(ACKED))


def test_a_cluster_is_upgraded_node_by_node_under_load(release, make_cluster):
    first, second, third = cluster = make_cluster(3, config=CONFIG, plugins=PLUGINS, env=release.env)
    contents = Contents(*cluster)
    replicated = [declare_quorum(cluster, first), declare(second, "mirrored-load")]

    def upgrade(node, *, cleanly):
        assert release.runs_on(node)
        for queue in (*replicated, "quorum", "mirrored"):
            await_in_sync(node, queue, *cluster)
        release.replace_on(node)  # As a package does it: the new commands stop the old server.
        if cleanly:
            for command in ("await_online_quorum_plus_one", "drain", "stop"):
                node.ctl(command)
            assert node.process.wait() == 0
        else:
            node.kill()
        for audit in audits:
            audit.advance(*(one for one in cluster if one is not node), bursts=1)
        node.start().ctl("await_online_nodes", 3)
        assert not release.runs_on(node)
        for audit in (*audits, lone):
            audit.advance(bursts=1)

    with contextlib.ExitStack() as load:
        audits = [
            load.enter_context(Audit(queue, cluster, consumer, PAUSE_S))
            for queue, consumer in zip(replicated, (third, first), strict=True)
        ]
        for audit in audits:
            audit.excuse(stored_twice=True)
        lone = load.enter_context(Audit(declare(second, "unreplicated"), [first], pause_s=PAUSE_S))
        contents.before_stopping(first)

        upgrade(first, cleanly=True)
        assert cluster.status(first)["older_nodes"] == names(second, third)
        for queue in (*replicated, "quorum", "mirrored"):
            await_in_sync(first, queue, *cluster)
        for node, other in ((first, second), (second, first)):
            contents.check_definitions(node)
            mixed.use_commands(node, cluster, DEPTHS)
            mixed.use_lists(node, cluster, DEPTHS)
            mixed.act_across(node, other)
            mixed.talk_across(node, other)
        third.ctl("rebalance")  # So that each version leads replicas of the other.

        upgrade(second, cleanly=False)
        upgrade(third, cleanly=True)
        first.ctl("post_upgrade")
        assert cluster.status(first)["older_nodes"] == []

        lone.senders[first].stop()
        assert lone.confirmed <= set(numbers_of(drain(third, lone.queue))) <= lone.sent
        for audit in audits:
            audit.finish(cluster)
    contents.check(second)
    assert not any("exited with" in node.log for node in cluster)


def test_a_node_can_go_back_until_the_last_member_is_upgraded(release, make_cluster):
    founder, member, last = cluster = make_cluster(3, ram=2, workers=1, env=release.env)

    def older():
        return cluster.status()["older_nodes"]

    last.stop()
    for node in (founder, member):
        release.replace_on(node)
        node.restart()
    assert older() == [last.name]
    release.install_on(member)
    member.restart()
    eventually(lambda: older() == names(member, last))

    for command in ("stop_app", "reset"):
        member.ctl(command)
    cluster.join(member, "--ram")
    assert older() == names(member, last)
    for command in ("stop_app", "reset"):
        member.ctl(command)

    release.replace_on(last)
    last.start()
    eventually(lambda: any("Every member is upgraded" in node.log for node in (founder, last)))
    last.stop()
    assert older() == []
    assert "upgrade it before it joins" in refusal(member, "join_cluster", "--ram", founder.name)
    release.install_on(last)
    assert "upgrade this node" in refused_start(last)
    release.replace_on(last)
    last.start()
