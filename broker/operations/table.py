"""Finds an operation by name, checks its arguments and runs it."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

import msgspec

import broker.operations
from broker.amqp.errors import PreconditionFailed, Unimplemented
from broker.calls.operations import Failed
from broker.ipc.control import PeerGone
from broker.ipc.faults import as_refusal
from broker.node.supervisor import Supervisor

Row = dict[str, Any]
Function = Callable[..., Awaitable[Any]]
F = TypeVar("F", bound=Function)

_ON_APPLICATION: Final[dict[str, Function]] = {}
_ON_NODE: Final[dict[str, Function]] = {}


def operation(function: F) -> F:
    """It is given the running Application, and is refused or cancelled if that stops."""
    _ON_APPLICATION[function.__name__] = function
    return function


def node_operation(function: F) -> F:
    """It is given the Supervisor, and works after `stop_app` too."""
    _ON_NODE[function.__name__] = function
    return function


@functools.cache
def load() -> None:
    for module in pkgutil.walk_packages(broker.operations.__path__, "broker.operations."):
        importlib.import_module(module.name)


async def perform(node: Supervisor, name: str, arguments: dict[str, Any]) -> Any:
    """Raises only AmqpErrors: a fault in an operation must not end the node."""
    load()
    try:
        if function := _ON_NODE.get(name):
            return await function(node, **_checked(function, arguments))
        if function := _ON_APPLICATION.get(name):
            with node.while_running() as application:
                return await function(application, **_checked(function, arguments))
        raise Unimplemented(f"this node has no operation '{name}'")
    except PeerGone:
        raise Failed("a process of the node ended meanwhile; try again") from None
    except Exception as error:
        raise as_refusal(error, name) from None


def _checked(function: Function, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return msgspec.structs.asdict(msgspec.convert(arguments, _arguments_type(function)))
    except msgspec.ValidationError as error:
        raise PreconditionFailed(str(error).replace("`$.", "`")) from None


@functools.cache
def _arguments_type(function: Function) -> type[msgspec.Struct]:
    _, *parameters = inspect.signature(function).parameters.values()
    fields: list[Any] = [
        (one.name, one.annotation, *([] if one.default is one.empty else [one.default])) for one in parameters
    ]
    return msgspec.defstruct(function.__name__, fields, kw_only=True, forbid_unknown_fields=True)
