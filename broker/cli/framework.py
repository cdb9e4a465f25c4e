"""Declares commands, and runs one as RabbitMQ's tools do: options anywhere, and their exit codes."""

import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NoReturn

import click
import msgspec

import broker.cli.commands
from broker.amqp.errors import AccessRefused, AmqpError, InternalError, NotFound
from broker.cli.output import FORMATTERS, compact_json
from broker.cli.session import Exit, Failure, Session
from broker.config.errors import ConfigError, printable, quoted, suggestion
from broker.operations.protocol import AlreadyExists, Unparsable, WrongState

CTL: Final = "ctl"
DIAGNOSTICS: Final = "diagnostics"
PLUGINS: Final = "plugins"
BOTH: Final = (CTL, DIAGNOSTICS)
Exits = Mapping[type[AmqpError], Exit]

_EXITS: Final[Exits] = {
    WrongState: Exit.USAGE,
    Unparsable: Exit.DATA,
    AccessRefused: Exit.DATA,
    AlreadyExists: Exit.SOFTWARE,
    InternalError: Exit.SOFTWARE,
}
NO_VHOST: Final[Exits] = {NotFound: Exit.DATA}
_TIMEOUT_S_MAX: Final = 10**9
_commands: Final[dict[str, dict[str, click.Command]]] = {}


def _seconds(text: str) -> float | None:
    if not -1 <= float(text) <= _TIMEOUT_S_MAX and text != "infinity":
        raise ValueError(f"{quoted(text)} is not a number of seconds")
    return float(text) if 0 < float(text) <= _TIMEOUT_S_MAX else None


# Their names are Session's fields.
_COMMON: Final = (
    click.Option(
        ["-n", "--node", "node_option"], metavar="NODE", help="The node. Default: RABBITMQ_NODENAME."
    ),
    click.Option(["-p", "--vhost"], default="/", metavar="VHOST", help="The virtual host. Default: /."),
    click.Option(
        ["-t", "--timeout", "timeout_s"], type=_seconds, metavar="SECONDS", help="Give up after this long."
    ),
    click.Option(["-l", "--longnames"], is_flag=True, help="Complete a node's name with the full host name."),
    click.Option(["-q", "--quiet"], is_flag=True, help="Leave out the banner."),
    click.Option(["-s", "--silent"], is_flag=True, help="Leave out the banner and the table's header."),
    click.Option(["--table-headers/--no-table-headers"], default=True, help="Print a table's header."),
    click.Option(
        ["--formatter"],
        type=click.Choice(FORMATTERS, case_sensitive=False),
        default="table",
        help="How to print the result. Default: table, which is tab-separated.",
    ),
    click.Option(["--erlang-cookie"], metavar="COOKIE", help="For a node on another host."),
)
_TAKE_A_VALUE: Final = {name for option in _COMMON if not option.is_flag for name in option.opts}


def command(
    *tools: str, name: str = "", also: Sequence[str] = (), exits: Exits | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Goes above click's own decorators, on a function whose first parameter is the Session.

    The command belongs to leveretctl unless `tools` are named. `exits` overrides the exit codes of refusals.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        def run(**values: Any) -> None:
            session = Session(**{one.name: values.pop(one.name) for one in _COMMON if one.name in values})
            try:
                function(session, **values)
            except AmqpError as error:
                code = {**_EXITS, **(exits or {})}.get(type(error), Exit.UNAVAILABLE)
                _fail(session, Failure(code, error.reason))
            except ConfigError as error:
                _fail(session, Failure(Exit.CONFIG, str(error)))
            except Failure as failure:
                _fail(session, failure)

        parameters = [*reversed(getattr(function, "__click_params__", [])), *_COMMON]
        # Click would cut the first sentence off where the line ends.
        summary = re.split(r"(?<=\.)\s+(?=[A-Z])", " ".join((function.__doc__ or "").split()))[0]
        for each in (name or function.__name__, *also):
            made = click.Command(
                each,
                callback=run,
                params=parameters,
                help=function.__doc__,
                short_help=summary,
                hidden=each in also,
            )
            for tool in tools or (CTL,):
                _commands.setdefault(tool, {})[each] = made
        return function

    return register


def _fail(session: Session, failure: Failure) -> NoReturn:
    if failure.code == Exit.OK:
        session.warn(str(failure))
    elif session.formatter == "json":
        click.echo(compact_json({"result": "error", "message": str(failure)}), err=True)
    else:
        click.echo("Error: " + printable(str(failure)), err=True)
    sys.exit(failure.code)


def json_argument(text: str, kind: Any = Any, code: Exit = Exit.UNAVAILABLE) -> Any:
    try:
        return msgspec.json.decode(os.fsencode(text), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Failure(code, f"could not parse the JSON {quoted(text)}: {error}") from None


def chosen_columns(asked: Sequence[str], default: str, others: str) -> list[str]:
    known = (default + " " + others).split()
    columns = list(dict.fromkeys(" ".join(asked).replace(",", " ").split())) or default.split()
    for column in columns:
        if column not in known:
            hint = suggestion(column, known) or f"; there are {', '.join(known)}"
            raise Failure(Exit.USAGE, f"there is no column {quoted(column)}{hint}")
    return columns


def commands_of(tool: str) -> dict[str, click.Command]:
    for module in pkgutil.iter_modules(broker.cli.commands.__path__, "broker.cli.commands."):
        importlib.import_module(module.name)
    return _commands[tool]


def _command_first(arguments: list[str], known: Mapping[str, click.Command]) -> list[str]:
    words = [
        at
        for at, word in enumerate(arguments)
        if not word.startswith("-") and (at == 0 or arguments[at - 1] not in _TAKE_A_VALUE)
    ]
    if not words:
        return ["version"] if "--version" in arguments else ["--help"]
    # Only after an option that may have a value of its own can a later word be the command.
    at = next(
        (at for at in words if arguments[at] in known or at == 0 or arguments[at - 1][:2] != "--"), words[0]
    )
    if arguments[at] == "help":
        return [*(arguments[later] for later in words if later > at), "--help"]
    return [arguments[at], *arguments[:at], *arguments[at + 1 :]]


def run_tool(tool: str, summary: str) -> NoReturn:
    known = commands_of(tool)
    group = click.Group(
        commands=known,
        help=summary + "\n\nOptions may come before or after the command. 'help COMMAND' lists them.",
        context_settings={"help_option_names": ["--help", "-?"], "max_content_width": 110},
    )
    try:
        arguments = _command_first(sys.argv[1:], known)
        if arguments[0] not in (*known, "--help"):
            raise click.UsageError(
                f"Command {quoted(arguments[0])} not found{suggestion(arguments[0], known)}"
            )
        group.main(arguments, standalone_mode=False, windows_expand_args=False)
    except click.ClickException as error:
        error.show()
        sys.exit(Exit.USAGE)
    except click.Abort:
        sys.exit(130)
    sys.exit(0 if sys.argv[1:] else Exit.USAGE)
