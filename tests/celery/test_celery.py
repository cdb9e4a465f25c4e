import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.celery.leveret_tasks import make_app
from tests.support.waiting import PATIENCE_S, eventually


@pytest.fixture(params=[False, True], ids=["default", "quorum"])
def app(request, node, tmp_path):
    """With one worker, whose prefetch count is 4."""
    log = tmp_path / "celery.log"
    with log.open("w") as output:
        worker = subprocess.Popen(
            [sys.executable, "-m", "celery", "-A", "leveret_tasks", "worker", "-c", "1", "-l", "info"],
            cwd=Path(__file__).parent,
            env=os.environ | {"TASKS_URL": node.url, "TASKS_QUORUM": str(request.param)},
            stdout=output,
            stderr=output,
        )
    try:
        eventually(lambda: "ready." in log.read_text() or worker.poll() is not None)
        assert worker.poll() is None, log.read_text()
        with make_app(node.url, request.param) as application:
            yield application
    finally:
        worker.terminate()
        worker.wait(PATIENCE_S)
    assert "Traceback" not in log.read_text()


def test_celery_runs_tasks_chains_retries_countdowns_and_pings(app):
    add = app.tasks["add"]
    # A worker holds these unacknowledged, and must raise its prefetch count to get any more.
    for _ in range(10):
        add.apply_async((0, 0), countdown=3600)
    results = [
        add.delay(1, 2),
        (add.s(1, 1) | add.s(2) | add.s(3)).delay(),
        app.tasks["succeed_on_attempt"].delay(3),
        *(add.apply_async((number, 10), countdown=3) for number in range(6)),
    ]
    assert [result.get(PATIENCE_S) for result in results] == [3, 7, 3, *range(10, 16)]
    assert list(app.control.inspect(timeout=PATIENCE_S, limit=1).ping().values()) == [{"ok": "pong"}]
