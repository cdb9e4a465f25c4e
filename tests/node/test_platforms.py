"""Machines that lack something."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from broker.store.reserve import RESERVE_FILE_SIZE_MIN, RESERVE_FILES
from tests.support.node import BIN
from tests.support.traffic import declare, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S

ROOT = Path(__file__).parents[2]


def require(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def refusal_of(node):
    assert node.launch().process.wait(PATIENCE_S) == 1
    (line,) = node.output.splitlines()
    return line


def test_a_node_needs_no_fallocate_memfd_or_pidfd(make_node, tmp_path):
    wrapper = tmp_path / "without_calls"
    subprocess.run(
        ["cc", "-Wall", "-Werror", Path(__file__).with_name("without_calls.c"), "-o", wrapper], check=True
    )
    node = make_node(workers=1)
    node.command.insert(0, wrapper)
    fill(node.start(), declare(node, "q"), range(50), size=5000)
    node.kill_children("msg_store_persistent", "worker 0")
    fill(node, "q", range(50, 100))

    subprocess.run([wrapper, BIN / "leveretctl", "stop"], env=node.env, check=True, timeout=PATIENCE_S)

    assert node.process.poll() == 0
    reserve = [file.stat() for file in node.data_dir.glob("msg_store_persistent/*.reserve")]
    assert [one.st_blocks * 512 >= RESERVE_FILE_SIZE_MIN for one in reserve] == [True] * RESERVE_FILES
    assert numbers_of(drain(node.start(), "q")) == list(range(100))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("size=1m", "/dev/shm is too small, or full: it holds 1.0 MiB"),
        ("ro", "/dev/shm, which must be writable"),
    ],
)
def test_an_unfit_dev_shm_is_named(make_node, options, complaint):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("it needs mount namespaces")
    node = make_node(workers=1)
    node.command[:0] = [*unshare, "sh", "-c", f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$0"']
    assert complaint in refusal_of(node)


def test_an_old_kernel_is_refused(make_node):
    node = make_node(workers=1)
    node.command[:0] = ["setarch", "--uname-2.6"]
    assert "Leveret needs 4.14 or newer" in refusal_of(node)
    assert not node.data_dir.exists()


@pytest.mark.parametrize("folder", ["native", "perf/native"])
def test_the_c_modules_build_with_musl(tmp_path, folder):
    require(shutil.which("musl-gcc"), "it needs musl-gcc, which is in Debian's musl-tools")
    flags = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,--no-undefined"]
    subprocess.run(["musl-gcc", *flags, *(ROOT / folder).glob("*.c"), "-o", tmp_path / "all.so"], check=True)
