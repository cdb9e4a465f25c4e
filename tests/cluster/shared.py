"""A cluster that several tests use in turn, since making one takes longer than most of them."""

import contextlib

from tests.cluster.conftest import Cluster
from tests.support.node import Node


@contextlib.contextmanager
def shared_cluster(tmp_path_factory):
    """Empty at first. No process may fail unnoticed."""
    made = []

    def make_node(**options):
        made.append(Node(tmp_path_factory.mktemp("node"), **options))
        return made[-1]

    try:
        yield Cluster(make_node)
    finally:
        for node in made:
            node.close()
    for node in made:
        assert "Traceback" not in node.log, node.log


def form(cluster, nodes):
    """Of disc nodes that have yet to start."""
    cluster.start(*nodes)
    cluster.append(nodes[0])
    for node in nodes[1:]:
        cluster.join(node)
    return cluster


def whole(cluster):
    """Should a test have failed with a node down."""
    if down := [node for node in cluster if node.process.poll() is not None]:
        cluster.start(*down)
    return cluster
