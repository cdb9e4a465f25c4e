"""Telling a child process that hangs from one that is busy."""

import subprocess
import sys
import time

import pytest

from broker.cluster.liveness import BUSY_MAX_S, RETRY_S, Probe
from broker.scheduling import Future

LOOKS = round(BUSY_MAX_S / RETRY_S)


@pytest.fixture
def probe_of():
    started = []

    def start(loop):
        program = f"import os, time\nprint(flush=True)\nwhile True: {loop}"
        started.append(child := subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE))
        child.stdout.readline()
        return Probe(child.pid, Future())

    yield start
    for child in started:
        child.kill()
        child.communicate()


def looks_until_suspect(probe, pause_s):
    for looks in range(2 * LOOKS):
        if probe.is_suspect(RETRY_S):
            return looks
        time.sleep(pause_s)


def test_a_process_that_only_wakes_now_and_then_is_suspect(probe_of):
    probe = probe_of("time.sleep(0.15); sum(range(300_000))")
    assert looks_until_suspect(probe, 0.05) < LOOKS - 1


def test_a_process_that_wants_a_core_is_given_time_however_little_it_gets(probe_of):
    probe = probe_of("os.nice(19)")
    assert looks_until_suspect(probe, 0) == pytest.approx(LOOKS, abs=1)
    probe.answer.resolve(None)
    assert not probe.is_suspect(RETRY_S)
