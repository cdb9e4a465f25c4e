"""Publishing, getting, browsing and replaying for a user, whose permissions the worker checks."""

from typing import TypeVar

from broker.calls import message_calls as calls
from broker.calls.operations import Failed
from broker.ipc.control import Request
from broker.node.application import Application
from broker.operations.across import ask_owner
from broker.operations.table import operation

R = TypeVar("R")


async def ask_any_worker(app: Application, call: Request[R]) -> R:
    for worker in app.workers:
        if worker.control and worker.ready.is_set():
            return await worker.control.ask(call)
    raise Failed("the workers are being restarted; try again")


async def _ask_owner(app: Application, vhost: str, name: str, call: Request[R]) -> R:
    if not (queue := app.registry.catalog.vhost(vhost).queues.get(name)):
        return await ask_any_worker(app, call)  # It looks at permissions before it says what is missing.
    return await ask_owner(app, queue, call)


@operation
async def publish_message(app: Application, *, call: calls.Publish) -> bool:
    return await ask_any_worker(app, call)


@operation
async def try_route(app: Application, *, call: calls.TryRoute) -> list[str]:
    return await ask_any_worker(app, call)


@operation
async def get_messages(app: Application, *, call: calls.GetMessages) -> calls.Shown:
    return await _ask_owner(app, call.vhost, call.queue, call)


@operation
async def browse_messages(app: Application, *, call: calls.Browse) -> calls.Shown:
    return await _ask_owner(app, call.vhost, call.queue, call)


@operation
async def replay_dead_letters(app: Application, *, call: calls.ReplayDeadLetters) -> calls.Replayed:
    return await _ask_owner(app, call.vhost, call.queue, call)
