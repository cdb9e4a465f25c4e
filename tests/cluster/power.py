"""Disks that can lose power: each is an ext4 file system in a file, mounted on a node's data directory."""

import os
import shutil
import subprocess

import pytest

SIZE = 2 << 30  # The file is sparse.
# data=journal turns O_DIRECT off, so that all that is not synced waits in the page cache.
MOUNT_OPTIONS = "loop,data=journal,commit=600,noinit_itable"


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


def require_loop_devices():
    if os.geteuid() or not os.path.exists("/dev/loop-control") or not shutil.which("mkfs.ext4"):
        pytest.skip("cutting a disk's power needs root, loop devices and mkfs.ext4")


class Drive:
    def __init__(self, directory):
        self.path, self._image = directory / "data", directory / "drive.img"
        self.path.mkdir()
        with self._image.open("wb") as image:
            image.truncate(SIZE)
        _run("mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1", self._image)
        self._mount()

    def _mount(self):
        _run("mount", "-o", MOUNT_OPTIONS, self._image, self.path)

    def lose_power(self):
        """Once its node is dead. It comes back with only what had reached the device."""
        witness = self.path / "never-synced"
        witness.write_text("lost")
        reached = self._image.with_suffix(".reached")
        _run("cp", "--sparse=always", self._image, reached)
        self.remove()
        reached.rename(self._image)
        self._mount()
        assert not witness.exists() or witness.read_text() != "lost"

    def remove(self):
        if self.path.is_mount():
            _run("umount", "--lazy", self.path)
        self._image.unlink()
