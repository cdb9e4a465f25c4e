"""The switches of faulty_disk.c."""

import contextlib
import os
import shlex
import subprocess
from pathlib import Path

from tests.support.waiting import eventually


def compile_library(directory):
    library, source = directory / "faulty_disk.so", Path(__file__).with_suffix(".c")
    flags = ["-std=c11", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-shared", "-fPIC"]
    subprocess.run(
        [*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-o", library, "-ldl"], check=True
    )
    return library


class FaultyDisk:
    def __init__(self, library, switches):
        self._switches = switches
        switches.mkdir()
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}"
        self.env = {"LD_PRELOAD": preloaded.strip(), "FAULT_SWITCHES": str(switches)}

    @contextlib.contextmanager
    def fault(self, name, path_part="/msg_store_persistent"):
        (self._switches / "stalled").unlink(missing_ok=True)
        (self._switches / name).write_text(path_part)
        try:
            yield
        finally:
            (self._switches / name).unlink()

    def wait_for_stall(self):
        eventually((self._switches / "stalled").exists)
