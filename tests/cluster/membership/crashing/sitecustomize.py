"""On PYTHONPATH, this kills a supervisor, or makes it fail or stand still, at a step of a membership command.

A step is the moment after anything that lasts: a change of the node's record or files, or a write
to etcd. The file `steps-left` in the node's home says how many may pass. Upkeep's steps count too.
After that number it may say "fail" or "stop".
"""

import errno
import os
import signal
import sys
from pathlib import Path

COUNTER = Path(os.environ["HOME"], "steps-left")


def step():
    if COUNTER.exists():
        left, _, action = COUNTER.read_text().partition(" ")
        if int(left):
            return COUNTER.write_text(f"{int(left) - 1} {action}")
        COUNTER.unlink()
        if action == "fail":
            raise OSError(errno.EIO, "the step was made to fail")
        os.kill(os.getpid(), signal.SIGSTOP if action == "stop" else signal.SIGKILL)


def count(owner, name):
    original = getattr(owner, name)

    def counted(*arguments, **options):
        result = original(*arguments, **options)
        step()
        return result

    setattr(owner, name, counted)


if any(word.endswith("leveret-server") for word in sys.orig_argv):
    from broker.cluster import files, keys, membership_file
    from broker.cluster.etcd.client import Etcd

    count(membership_file, "save")
    count(files, "move_into")
    call = Etcd.call

    async def counted_call(self, request, *arguments):
        answer = await call(self, request, *arguments)
        # A running application writes too, so only what names members counts.
        names = ("member/", "/node/", "/departed/", "/cluster", "/def/")
        is_sign_of_life = keys.LIVE in repr(request)
        if not (request.repeatable or is_sign_of_life) and any(word in repr(request) for word in names):
            step()
        return answer

    Etcd.call = counted_call
