"""The records that pass between a queue's leader and a follower.

Each has the queue's id, and then the numbers listed here: its `subject` and its `value`.

A session is one leader's claim on one follower, on one connection. The follower counts the changes
of a session, and acknowledges how many its store has made safe.
"""

from typing import Final

# To a follower
HELLO: Final = 64  # session, epoch
APPEND: Final = 65  # lane; entries
CHANGE: Final = 66  # lane, store operation; its payload
SENDER: Final = 67  # sender id, how many of its batches the log has, or 0 if that is unknown
GOODBYE: Final = 68
EQUAL: Final = 69  # It has been sent all that the leader has.
FETCH: Final = 70  # lane; the one range of indexes to read from

# To a leader
INVENTORY: Final = 80  # session, replica id; the store's ranges of live entries
ACKNOWLEDGE: Final = 81  # session, changes
REFUSE: Final = 82  # session
DAMAGED_INVENTORY: Final = 83  # In place of INVENTORY, from a replica that may lack confirmed entries.
FOUND: Final = 84  # session; entries. With the next, it answers a FETCH.
FOUND_UNTIL: Final = 85  # session, the index up to which those were all

# With Capability.RECLAIM, between a new leader and a worker that has dialled it
ROLL_CALL: Final = 96  # epoch, ticket
PRESENT: Final = 97  # ticket. Its consumers have reclaimed what they hold.
