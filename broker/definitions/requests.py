"""The changes that a worker asks the registry for."""

import msgspec

from broker.definitions import topology
from broker.definitions.edit import Edit
from broker.definitions.records import Binding, Exchange, Queue


class _Amendment(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class DeclareQueue(_Amendment, frozen=True):
    queue: Queue

    def __call__(self, edit: Edit) -> None:
        topology.declare_queue(edit, self.queue)


class DeleteQueue(_Amendment, frozen=True):
    queue_id: int

    def __call__(self, edit: Edit) -> None:
        topology.delete_queue(edit, self.queue_id)


class DeleteExclusiveQueues(_Amendment, frozen=True):
    connection: int

    def __call__(self, edit: Edit) -> None:
        topology.delete_exclusive_queues(edit, self.connection)


class DeclareExchange(_Amendment, frozen=True):
    exchange: Exchange

    def __call__(self, edit: Edit) -> None:
        topology.declare_exchange(edit, self.exchange)


class DeleteExchange(_Amendment, frozen=True):
    vhost: str
    name: str
    if_unused: bool

    def __call__(self, edit: Edit) -> None:
        topology.delete_exchange(edit, self.vhost, self.name, self.if_unused)


class Bind(_Amendment, frozen=True):
    binding: Binding
    connection: int

    def __call__(self, edit: Edit) -> None:
        topology.bind(edit, self.binding, self.connection)


class Unbind(_Amendment, frozen=True):
    binding: Binding
    connection: int

    def __call__(self, edit: Edit) -> None:
        topology.unbind(edit, self.binding, self.connection)


Amendment = (
    DeclareQueue | DeleteQueue | DeleteExclusiveQueues | DeclareExchange | DeleteExchange | Bind | Unbind
)
