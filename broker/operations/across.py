"""How an operation reaches the other nodes of a cluster. On a single node there are none."""

import typing
from typing import Any, Final, TypeVar

import msgspec

from broker.amqp.errors import AmqpError, NotFound, PreconditionFailed, Unimplemented
from broker.calls import cluster_protocol, message_calls, protocol
from broker.calls.operations import Failed, Perform
from broker.definitions.records import Queue
from broker.ipc.control import PeerGone, Request
from broker.ipc.framing import answer_type
from broker.node.application import Application
from broker.operations.table import operation

R = TypeVar("R")

OTHERS_TIMEOUT_S: Final = 15.0  # A node that takes longer is left out of a listing.
_WORKER_CALLS: Final[dict[str, type[Request[Any]]]] = {
    call.__name__: call
    for call in (
        protocol.ActOnQueue,
        protocol.CloseConnections,
        protocol.ReportConnections,
        protocol.ReportQueues,
        cluster_protocol.ReportReplicas,
        message_calls.Browse,
        message_calls.GetMessages,
        message_calls.ReplayDeadLetters,
    )
}


def _require_understood(node_name: str, refusal: AmqpError) -> None:
    is_unknown_argument = isinstance(refusal, PreconditionFailed) and "unknown field" in refusal.reason
    if is_unknown_argument or isinstance(refusal, Unimplemented):
        raise Failed(f"{node_name} runs an older version, and must be upgraded for this: {refusal.reason}")


async def from_others(app: Application, name: str, /, **arguments: Any) -> dict[str, Any]:
    """What an operation gives on each other node that answers, by the node's name.

    Raises Failed if one is too old for it, since the result would pass for a whole one."""
    refusals: dict[str, AmqpError] = {}
    answers = await app.mode.ask_others(Perform(name, arguments), OTHERS_TIMEOUT_S, refusals)
    for node, refusal in refusals.items():
        _require_understood(node, refusal)
    return answers


async def ask_all_workers(app: Application, call: Request[R]) -> list[tuple[str, R]]:
    """Each answer comes with its node's name."""
    answers = [(app.environment.node_name, answer) for answer in await app.ask_workers(call)]
    others = await from_others(app, "relay_to_workers", name=type(call).__name__, call=call)
    return answers + [(node, _as_answer(call, one)) for node, some in others.items() for one in some]


async def ask_owner(app: Application, queue: Queue, call: Request[R]) -> R:
    """The worker that serves the queue, on whichever node."""
    member = app.member
    if not member or not (state := member.registry.state_of(queue.id)) or state.leader == member.node_id:
        return await _ask_own_worker(app, queue, call)
    relayed = Perform("relay_to_owner", {"queue_id": queue.id, "name": type(call).__name__, "call": call})
    try:
        if not (caller := member.links.callers().get(state.leader)):
            raise PeerGone
        return _as_answer(call, await caller.ask(relayed))
    except PeerGone:
        raise Failed(f"{queue} is on {member.view.name_of(state.leader)}, which does not answer") from None
    except AmqpError as refusal:
        _require_understood(member.view.name_of(state.leader), refusal)
        raise


async def _ask_own_worker(app: Application, queue: Queue, call: Request[R]) -> R:
    if not (control := app.workers[queue.owner or 0].control):
        raise Failed(f"the worker of {queue} is being restarted; try again")
    return await control.ask(call)


def _as_answer(call: Request[R], answer: Any) -> R:
    return typing.cast(R, msgspec.convert(answer, answer_type(type(call))))


def _as_call(app: Application, name: str, call: Any) -> Request[Any]:
    if not app.member or name not in _WORKER_CALLS:
        raise Unimplemented(f"this node does not pass '{name}' to its workers")
    try:
        request: Request[Any] = msgspec.convert(call, _WORKER_CALLS[name])
    except msgspec.ValidationError as error:
        raise Unimplemented(f"this node does not pass that form of '{name}' on: {error}") from None
    return request


@operation
async def relay_to_workers(app: Application, *, name: str, call: Any) -> list[Any]:
    return await app.ask_workers(_as_call(app, name, call))


@operation
async def relay_to_owner(app: Application, *, queue_id: int, name: str, call: Any) -> Any:
    if not (queue := app.registry.catalog.queues_by_id.get(queue_id)):
        raise NotFound("the queue has just been deleted")
    if not app.mode.leads(queue):
        raise Failed(f"{queue} has just moved to another node; try again")
    return await _ask_own_worker(app, queue, _as_call(app, name, call))
