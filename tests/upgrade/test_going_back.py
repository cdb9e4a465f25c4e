"""The release would misread what a single node has stored since, so it must not start on it."""

import pytest

from tests.support.traffic import Consumer, declare, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(300)]


def stored_files(node):
    return {file.name: file.read_bytes() for file in (node.data_dir / "msg_store_persistent").iterdir()}


def test_the_release_refuses_an_upgraded_single_node_and_harms_nothing(release, make_node):
    node = make_node(workers=2, env=release.env).start()
    queue = declare(node)
    fill(node, queue, range(10))
    release.replace_on(node)
    node.restart()
    Consumer(node, queue).take(10)
    node.kill()
    before = stored_files(node)

    release.install_on(node)
    assert node.launch().process.wait(PATIENCE_S) == 1

    assert "definitions.sqlite has format version 2, and this Leveret reads up to 1" in node.output
    assert stored_files(node) == before
    release.replace_on(node)
    assert numbers_of(drain(node.start(), queue)) == list(range(10))
