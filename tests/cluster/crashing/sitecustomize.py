"""On PYTHONPATH, this kills a supervisor at a chosen step of a membership command.

A step is the moment after anything that lasts: a change of the node's record or files, or a write
to etcd. The file `steps-left` in the node's home says how many may pass. Upkeep's steps count too.
"""

import os
import signal
import sys
from pathlib import Path

COUNTER = Path(os.environ["HOME"], "steps-left")


def step():
    if COUNTER.exists():
        if not (left := int(COUNTER.read_text())):
            COUNTER.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        COUNTER.write_text(str(left - 1))


def count(owner, name):
    original = getattr(owner, name)

    def counted(*arguments, **options):
        result = original(*arguments, **options)
        step()
        return result

    setattr(owner, name, counted)


if any(word.endswith("leveret-server") for word in sys.orig_argv):
    from broker.cluster import files, membership_file
    from broker.cluster.etcd.client import Etcd

    count(membership_file, "save")
    count(files, "move_into")
    call = Etcd.call

    async def counted_call(self, request, *arguments):
        answer = await call(self, request, *arguments)
        # A running application writes too, so only what names members counts.
        if not request.repeatable and any(
            word in repr(request) for word in ("member/", "/node/", "/departed/", "/cluster", "/def/")
        ):
            step()
        return answer

    Etcd.call = counted_call
