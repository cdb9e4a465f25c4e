from types import SimpleNamespace

import trio

from broker.cluster.etcd import requests
from broker.cluster.etcd.answers import Answer
from broker.cluster.etcd.client import Etcd
from broker.cluster.keys import NodeRecord
from broker.cluster.membership import voting
from broker.cluster.membership.local_member import LocalMember
from tests.cluster.outside_etcd import OutsideEtcd


def test_a_learner_is_added_again_right_after_its_removal(tmp_path, etcd_binary):
    async def add_and_remove(server):
        port = int(server.urls[0].rpartition(":")[2]) - 2000  # Claimed with the others, and unused.
        node = NodeRecord("id", "rabbit@127.0.0.1", "127.0.0.1", port, port, port)
        local = SimpleNamespace(etcd=Etcd(server.urls), node=node, member=SimpleNamespace(failures=0))
        ids = set()
        for _ in range(3):
            learner = voting.member_of(
                node, await LocalMember.patiently(local, lambda: voting._add_learner(local))
            )
            ids.add(learner.id)
            await local.etcd.call(requests.remove_member(learner.id), Answer)
        local.etcd.disconnect()
        return ids

    with OutsideEtcd(tmp_path) as server:
        assert len(trio.run(add_and_remove, server)) == 3
