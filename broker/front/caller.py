"""Who acts, in which vhost and over which connection."""

from dataclasses import dataclass, field
from typing import TypeVar

from broker.access import needs
from broker.access.principal import Principal
from broker.amqp.errors import missing
from broker.definitions import topology
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import Queue
from broker.front.context import FrontContext
from broker.front.flow import Flow
from broker.front.parking import Parking
from broker.queues.links import ConsumerSink, Counts, QueueGone, QueueRequest
from broker.scheduling import Future

T = TypeVar("T")


class Released(Exception):
    """Ends a handler whose client or channel was closed while it waited."""


@dataclass(slots=True, eq=False, repr=False)
class Caller:
    """The part of a `Client` that its channels need."""

    context: FrontContext
    id: int
    name: str
    principal: Principal
    vhost: VhostCatalog
    flow: Flow
    parking: Parking
    properties_size_max: int  # Of a message that its protocol can carry.
    released: bool = field(default=False, init=False)

    def __str__(self) -> str:
        return f"connection ({self.name}, vhost: '{self.vhost.name}', user: '{self.principal.name}')"

    async def wait(self, future: Future[T]) -> T:
        result = await future
        if self.released:
            raise Released
        return result

    async def ask(self, queue: Queue, request: QueueRequest, sink: ConsumerSink | None = None) -> Counts:
        try:
            return await self.wait(self.context.routes.link_to(queue).request(request, sink))
        except QueueGone:
            raise missing("queue", queue.name, queue.vhost) from None

    def unlocked_queue(self, name: str) -> Queue:
        queue = self.vhost.queue(name)
        topology.require_exclusive_access(queue, self.id)
        return queue

    def readable_queue(self, name: str) -> Queue:
        needs.to_read(self.principal, self.vhost, name)
        return self.unlocked_queue(name)
