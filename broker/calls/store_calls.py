"""The supervisor's calls to the persistent store about what it has lost."""

import msgspec

from broker.ipc.control import Request
from broker.store.losses import Losses


class Opened(msgspec.Struct, frozen=True):
    losses: Losses
    is_refused: bool = False  # Its journal is gone, so it has changed nothing and stays closed.


class OpenPersistentStore(Request[Opened], frozen=True):
    directory: str
    live_queues: set[int]
    has_run: bool  # The directory is known to have held messages.
    # On a member of a cluster, the durable queues that no other node could mend.
    sole_copies: set[int] | None


class ReportLosses(Request[Losses], frozen=True):
    pass


class AcceptLosses(Request[Losses], frozen=True):
    """Answered with what was accepted, once that is on disk."""
