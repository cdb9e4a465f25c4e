"""How a single node's workers learn of changes to exchanges, queues and bindings without being woken.

The supervisor appends each committed change to shared memory. A worker looks there after it has read its
sockets and rings, and before it acts on what they brought. Whatever follows from a change, such as a publish
after `bind-ok` or another worker's messages for a new queue, was sent after the change was written. So the
change is in force everywhere from that moment, and a declare costs no call to any worker.
"""

from broker.ipc.control import Request


class FollowFeed(Request[None], frozen=True):
    """Brings the shared memory, which holds a frame for each Change. The worker has all before `position`."""

    position: int


class ReadFeed(Request[None], frozen=True):
    """Only wakes the worker. The answer says that it has acted on all that was written before the call."""
