from broker.store.losses import Losses


class StoreIncomplete(Exception):
    """The journal or the whole directory is gone. Nothing was changed."""

    def __init__(self, losses: Losses) -> None:
        super().__init__(losses)
        self.losses = losses


class StoreRefused(Exception):
    """The directory holds data that this version must not touch."""
