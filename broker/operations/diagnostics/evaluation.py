"""Answers the fixed expressions that tools give to `eval`. They are looked up, and nothing is evaluated."""

import os
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Final

from broker import PACKAGE_DIRECTORY
from broker.amqp.errors import AccessRefused, PreconditionFailed
from broker.config import render
from broker.config.errors import ConfigError
from broker.config.terms import Atom, Binary, Parser, Term, format_term
from broker.operations import table
from broker.operations.table import node_operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

Answer = Callable[..., Awaitable[str]]

EXPRESSION_SIZE_MAX: Final = 128 << 10
_OK: Final = Atom("ok")
# By the function's name and the types of its arguments.
_ANSWERS: Final[dict[tuple[str, tuple[type, ...]], Answer]] = {}


def _answers(names: str, *types: type) -> Callable[[Answer], Answer]:
    def register(answer: Answer) -> Answer:
        _ANSWERS.update({(name, types): answer for name in names.split()})
        return answer

    return register


@node_operation
async def evaluate(node: "Supervisor", *, expression: str) -> str:
    """The refusal does not quote the expression, which may hold a password."""
    if len(expression) > EXPRESSION_SIZE_MAX:
        raise PreconditionFailed(f"the expression is longer than {EXPRESSION_SIZE_MAX} characters")
    name, arguments = _parse_call(expression) or ("", [])
    if answer := _ANSWERS.get((name, tuple(map(type, arguments)))):
        return str(await answer(node, *arguments))
    if re.match(r"\s*application\s*:\s*(un)?set_env\b", expression):
        raise PreconditionFailed(
            "Leveret runs no Erlang; put the setting in rabbitmq.conf, and run stop_app and start_app"
        )
    known = ", ".join(f"{name}/{len(types)}" for name, types in _ANSWERS)
    raise PreconditionFailed(f"Leveret runs no Erlang; eval answers only one call of {known}")


def _parse_call(expression: str) -> tuple[str, list[Term]] | None:
    """None unless it is one call whose arguments are literals."""
    parser = Parser(expression, "eval")
    arguments: list[Term] = []
    try:
        names = [parser.term(), *([parser.term()] if parser.take(":") else [])]
        if not (all(isinstance(name, Atom) for name in names) and parser.take("(")):
            return None
        while not parser.take(")"):
            if arguments and not parser.take(","):
                return None
            argument = parser.term()
            if argument == "list_to_binary" and parser.take("("):
                if type(text := parser.term()) is not str or not parser.take(")"):
                    return None
                argument = Binary(text)
            arguments.append(argument)
    except ConfigError:
        return None
    parser.take(".")
    return (":".join(names), arguments) if parser.at_end() else None


@_answers("node erlang:node")
async def _node(node: "Supervisor") -> str:
    return format_term(Atom(node.environment.node_name))


@_answers("os:getpid")
async def _pid(node: "Supervisor") -> str:
    return format_term(str(os.getpid()))


@_answers("rabbit:is_running")
async def _is_running(node: "Supervisor") -> str:
    return format_term(node.is_running and not node.is_starting)


@_answers("rabbit:data_dir rabbit_mnesia:dir")
async def _data_directory(node: "Supervisor") -> str:
    return format_term(node.environment.data_dir)


@_answers("rabbit_nodes:cluster_name")
async def _cluster_name(node: "Supervisor") -> str:
    return format_term(Binary(await table.perform(node, "get_cluster_name", {})))


@_answers("rabbit_nodes:list_running rabbit_nodes:all_running")
async def _running_nodes(node: "Supervisor") -> str:
    return format_term(list(map(Atom, (await table.perform(node, "cluster_status", {}))["running_nodes"])))


@_answers("rabbit_nodes:list_members")
async def _members(node: "Supervisor") -> str:
    names = [one.name for one in node.local.membership.nodes] if node.local else [node.environment.node_name]
    return format_term(list(map(Atom, sorted(names))))


@_answers("ssl:clear_pem_cache")
async def _reload_certificates(node: "Supervisor") -> str:
    if node.application:  # Otherwise the next start reads them.
        await table.perform(node, "reload_certificates", {})
    return format_term(_OK)


@_answers("application:get_env", Atom, Atom)
async def _setting(node: "Supervisor", application: Atom, key: Atom) -> str:
    paths = {
        "plugins_dir": PACKAGE_DIRECTORY,
        "enabled_plugins_file": node.environment.enabled_plugins_file,
        "data_dir": node.environment.data_dir,
    }
    if application == "rabbit" and key in paths:
        return format_term((_OK, paths[key]))
    return render.get_env(node.effective_settings, key, application)


@_answers("application:get_all_env", Atom)
async def _settings(node: "Supervisor", application: Atom) -> str:
    return render.get_all_env(node.effective_settings, application)


@_answers("rabbit_access_control:check_user_pass_login", Binary, Binary)
async def _check_login(node: "Supervisor", name: Binary, password: Binary) -> str:
    try:
        login = {"name": name.encode().decode(), "password": password.encode().decode()}
        tags = (await table.perform(node, "authenticate_user", login))["tags"]
    except (AccessRefused, UnicodeError):
        return format_term((Atom("refused"), name, "user '~ts' - invalid credentials", [name]))
    backends = [(Atom("rabbit_auth_backend_internal"), Atom("none"))]
    return format_term((_OK, (Atom("user"), name, list(map(Atom, tags)), backends)))
