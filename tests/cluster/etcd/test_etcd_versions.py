"""A script stands in for each version: it takes only that version's flag, and runs the real etcd."""

import subprocess
import sys

import pytest

from tests.cluster.operating import names, refusal
from tests.support.waiting import eventually

OLD, NEW = "--experimental-peer-skip-client-san-verification", "--peer-skip-client-san-verification"
SCRIPT = """#!{python}
import os, sys
if sys.argv[1:] == ["--version"]:
    print("etcd Version: {version}")
elif {flag!r} in sys.argv and sum("skip-client-san" in one for one in sys.argv) == 1:
    os.execv({real!r}, [{real!r}, *({real_flag!r} if one == {flag!r} else one for one in sys.argv[1:])])
else:
    sys.exit("flag provided but not defined")
"""


@pytest.fixture
def install(tmp_path, etcd_binary):
    is_old = subprocess.run([etcd_binary, OLD, "--version"], capture_output=True).returncode == 0

    def write(version, flag):
        path = tmp_path / "other-etcd"
        real = {"real": etcd_binary, "real_flag": OLD if is_old else NEW}
        path.write_text(SCRIPT.format(python=sys.executable, version=version, flag=flag, **real))
        path.chmod(0o755)
        return f"cluster.etcd.binary = {path}"

    return write


def test_a_member_is_given_the_flag_of_the_etcd_that_is_installed_now(make_cluster, install):
    cluster = make_cluster(2, ram=1, workers=1, config=install("3.5.16", OLD))
    for version in ("3.6.4", "3.7.0"):
        install(version, NEW)
        eventually(lambda: cluster.etcd_process(cluster[0])).kill()
        eventually(lambda: cluster.status()["etcd"]["answering"] == names(cluster[0]))


def test_an_etcd_that_is_too_old_is_refused_by_its_version(make_cluster, install):
    cluster = make_cluster(1, workers=1, config=install("3.3.25", OLD))
    joiner = cluster.new_node(workers=1).start()

    said = refusal(joiner, "join_cluster", "--ram", cluster[0].name)

    assert "needs etcd 3.4 or later" in said
    assert "3.3.25" in said
