"""The supervisor's calls to the persistent store about what it has lost, and what it holds for no queue."""

from typing import Final

import msgspec

from broker.ipc.control import Request
from broker.store.losses import Losses

UNKNOWN_QUEUES_REMEDY: Final = (
    "Its definitions may be older than its messages. Put the later ones back, or run "
    "'leveretctl restore_unknown_queues' after stop_app, or 'leveretctl delete_unknown_queues'."
)


class Opened(msgspec.Struct, frozen=True):
    losses: Losses
    is_refused: bool = False  # Its journal is gone, so it has changed nothing and stays closed.
    unknown_queues: dict[int, int] = {}  # Messages, by the id of a queue that is neither live nor deleted.


class Deletions(msgspec.Struct, frozen=True):
    """Which of the stored queues that are not live are known to have been deleted."""

    ids: set[int] = set()
    is_inverted: bool = False  # All but those.

    def includes(self, queue: int) -> bool:
        return (queue in self.ids) != self.is_inverted


class OpenPersistentStore(Request[Opened], frozen=True):
    directory: str
    live_queues: set[int]
    has_run: bool  # The directory is known to have held messages.
    # On a member of a cluster, the durable queues that no other node could mend.
    sole_copies: set[int] | None
    deletions: Deletions = msgspec.field(default_factory=lambda: Deletions(is_inverted=True))


class DeleteQueues(Request[None], frozen=True):
    queues: set[int]


class ReportLosses(Request[Losses], frozen=True):
    pass


class AcceptLosses(Request[Losses], frozen=True):
    """Answered with what was accepted, once that is on disk."""
