"""What a queue has done since its worker started."""

import msgspec


class QueueCounters(msgspec.Struct, array_like=True, gc=False):
    published: int = 0
    delivered: int = 0  # To consumers that ack.
    delivered_no_ack: int = 0
    got: int = 0
    got_no_ack: int = 0
    got_nothing: int = 0
    redelivered: int = 0
    acknowledged: int = 0
    discarded: int = 0  # Rejected, expired or over a limit, with or without a dead-letter exchange.

    def note_get(self, no_ack: bool) -> None:
        """The last delivery was a basic.get."""
        if no_ack:
            self.delivered_no_ack -= 1
            self.got_no_ack += 1
        else:
            self.delivered -= 1
            self.got += 1

    def add(self, other: "QueueCounters") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
