"""The last release, installed from the repository's history, beside the working tree."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401

pytest.register_assert_rewrite("tests.upgrade.contents", "tests.upgrade.mixed")

RELEASE = "abb1336"
ROOT = Path(__file__).parents[2]


class Release:
    """It runs on this environment's libraries, ahead of the working tree in the module path."""

    def __init__(self, directory):
        self.directory = directory
        self.env = {"PYTHONPATH": str(directory)}

    def install_on(self, node):
        """For the node's next start, and for its commands at once."""
        node.env |= self.env

    def replace_on(self, node):
        """With the working tree, likewise."""
        del node.env["PYTHONPATH"]

    def runs_on(self, node):
        mapped = psutil.Process(node.process.pid).memory_maps()
        return any(Path(one.path).is_relative_to(self.directory) for one in mapped)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    archive = directory / "leveret.tar"
    found = subprocess.run(
        ["git", "archive", "--prefix=leveret/", "--output", archive, RELEASE],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        reason = f"commit {RELEASE} is not in this checkout's history: {found.stderr.strip()}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            *offline,
            "--target",
            directory / "site",
            archive,
        ],
        check=True,
    )
    return Release(directory / "site")
