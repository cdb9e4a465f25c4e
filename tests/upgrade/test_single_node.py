import pytest

from tests.upgrade.contents import CONFIG, PLUGINS, Contents

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(300)]


@pytest.mark.parametrize("cleanly", [True, False], ids=["after a stop", "after kill -9"])
def test_all_that_the_release_stored_is_there(release, make_node, cleanly):
    node = make_node(workers=2, config=CONFIG, plugins=PLUGINS, env=release.env).start()
    assert release.runs_on(node)
    contents = Contents(node)
    contents.before_stopping(node)
    stored = {file.suffix for file in (node.data_dir / "msg_store_persistent").iterdir()}
    assert stored >= {".idx", ".rdq"}

    release.replace_on(node)
    node.restart(cleanly=cleanly)
    assert not release.runs_on(node)
    contents.check_definitions(node)
    # What the first start converted must open too.
    node.restart(cleanly=not cleanly)

    contents.check(node)
    assert "[error]" not in node.log
