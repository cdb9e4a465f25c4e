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
from broker.calls.operations import AlreadyExists, Unparsable, WrongState
from broker.cli.output import FORMATTERS, compact_json, show_value
from broker.cli.session import DryRunEnd, Exit, Failure, Session
from broker.config.errors import ConfigError, printable, quoted, suggestion

CTL: Final = "ctl"
DIAGNOSTICS: Final = "diagnostics"
PLUGINS: Final = "plugins"
BOTH: Final = (CTL, DIAGNOSTICS)
# leveretctl has the commands of these two as well, so a link to it can stand for either.
QUEUES: Final = "queues"
UPGRADE: Final = "upgrade"
TOOLS: Final = (CTL, DIAGNOSTICS, PLUGINS, QUEUES, UPGRADE)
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


def _variable_option(names: list[str], variable: str) -> click.Option:
    def assign(_context: click.Context, _option: click.Parameter, value: str | None) -> None:
        if value:
            os.environ[variable] = value

    return click.Option(names, metavar="PATH", help=f"Sets {variable}.", expose_value=False, callback=assign)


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
    click.Option(["--dry-run"], is_flag=True, help="Print the banner, and do nothing."),
    _variable_option(["--enabled-plugins-file"], "RABBITMQ_ENABLED_PLUGINS_FILE"),
    _variable_option(["--data-dir", "--mnesia-dir"], "RABBITMQ_MNESIA_DIR"),
)
_TAKE_A_VALUE: Final = {name for option in _COMMON if not option.is_flag for name in option.opts}


def command(
    *tools: str, name: str = "", also: Sequence[str] = (), exits: Exits | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Goes above click's own decorators, on a function whose first parameter is the Session.

    The command belongs to leveretctl unless `tools` are named, and a listing also to leveret-diagnostics.
    `exits` overrides the exit codes of refusals.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        own = list(reversed(getattr(function, "__click_params__", [])))
        common = [one for one in _COMMON if not any(set(one.opts) & set(other.opts) for other in own)]

        def run(**values: Any) -> None:
            session = Session(**{one.name: values.pop(one.name) for one in common if one.name in values})
            try:
                function(session, **values)
            except DryRunEnd:
                return
            except AmqpError as error:
                code = {**_EXITS, **(exits or {})}.get(type(error), Exit.UNAVAILABLE)
                _report(session, Failure(code, error.reason))
            except ConfigError as error:
                _report(session, Failure(Exit.CONFIG, str(error)))
            except Failure as failure:
                _report(session, failure)
            if session.formatter == "json" and not session.has_printed:
                show_value(session, {"result": "ok", "node": session.node})

        # Click would cut the first sentence off where the line ends.
        summary = re.split(r"(?<=\.)\s+(?=[A-Z])", " ".join((function.__doc__ or "").split()))[0]
        for each in (name or function.__name__, *also):
            made = click.Command(
                each,
                callback=run,
                params=[*own, *common],
                help=function.__doc__,
                short_help=summary,
                hidden=each in also,
            )
            for tool in tools or (BOTH if each.startswith("list_") else (CTL,)):
                _commands.setdefault(tool, {})[each] = made
        return function

    return register


def refuse(*tools: str, names: str, reason: str) -> None:
    """For RabbitMQ's commands that have no meaning here. They stay out of the help."""

    def run() -> NoReturn:
        raise click.ClickException(f"Leveret has no {click.get_current_context().info_name}: {reason}")

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    for name in names.split():
        made = click.Command(name, anything, run, help=f"Not in Leveret: {reason}.", hidden=True)
        for tool in tools:
            _commands.setdefault(tool, {})[name] = made


def _report(session: Session, failure: Failure) -> None:
    if failure.code == Exit.OK:
        return session.warn(str(failure))
    if session.formatter == "json":
        click.echo(compact_json({"result": "error", "message": str(failure), **failure.details}), err=True)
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
    return (_commands[QUEUES] | _commands[UPGRADE] if tool == CTL else {}) | _commands[tool]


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
        if arguments[0] == "autocomplete":
            for name in sorted(name for name, one in known.items() if not one.hidden):
                if name.startswith("".join(arguments[1:2])):
                    click.echo(name)
        elif arguments[0] not in (*known, "--help"):
            raise click.UsageError(
                f"Command {quoted(arguments[0])} not found{suggestion(arguments[0], known)}"
            )
        else:
            group.main(arguments, standalone_mode=False, windows_expand_args=False)
    except click.ClickException as error:
        error.show()
        sys.exit(Exit.USAGE)
    except click.Abort:
        sys.exit(130)
    sys.exit(0 if sys.argv[1:] else Exit.USAGE)
