import pytest

from tests.durability.test_missing_files import refusal_of, remove_folder, remove_journal
from tests.support.traffic import declare, depth, fill

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(300)]


@pytest.mark.parametrize("remove", [remove_journal, remove_folder])
def test_files_that_are_missing_from_the_releases_data_are_noticed(release, make_node, remove):
    node = make_node(workers=1, env=release.env).start()
    fill(node, declare(node, "q"), range(700))
    node.stop()
    release.replace_on(node)
    remove(node)

    assert "It has lost an unknown number of messages" in refusal_of(node)
    node.ctl("accept_message_loss")
    assert depth(node.start(), "q") == 0
