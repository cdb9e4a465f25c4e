"""Direct reply-to. Replies go to a queue that is declared nowhere: its name says where it is."""

import re
from typing import Final

from broker.definitions.records import Queue, Vhost

REPLY_TO: Final = "amq.rabbitmq.reply-to"
REPLY_PREFIX: Final = REPLY_TO + "."
# No declared queue has this bit in its id, so no made-up name can reach one.
REPLY_ID_BIT: Final = 1 << 63
_NAME: Final = re.compile(re.escape(REPLY_PREFIX) + r"([0-9]{1,9})\.([0-9a-f]{1,14})")


def reply_queue(vhost: Vhost, worker: int, secret: int) -> Queue:
    """The same name means another queue in another vhost."""
    queue_id = REPLY_ID_BIT | (secret ^ vhost.id)
    return Queue(vhost.name, f"{REPLY_PREFIX}{worker}.{secret:x}", queue_id, durable=False, owner=worker)


def find_reply_queue(vhost: Vhost, name: str) -> Queue | None:
    parts = _NAME.fullmatch(name)
    return reply_queue(vhost, int(parts[1]), int(parts[2], 16)) if parts else None
