"""The expressions that tools give to rabbitmqctl eval."""

import sys
from typing import BinaryIO, Final

import click

from broker.cli.commands.node import BAD_VALUE
from broker.cli.framework import command
from broker.cli.output import show_term
from broker.cli.session import Exit, Failure, Session

READ_SIZE_MAX: Final = 1 << 20  # More than the node takes, so what is cut off here is refused there.


def _read(file: BinaryIO) -> str:
    return file.read(READ_SIZE_MAX).decode("utf-8-sig", "surrogateescape")


@command(name="eval", exits=BAD_VALUE)
@click.argument("expression", required=False)
def evaluate(session: Session, expression: str | None) -> None:
    """Answer one of the fixed Erlang expressions that tools send, such as 'node().'.

    Without EXPRESSION it is read from standard input. Any other is refused, with a list of those answered.
    """
    if not (expression := expression or _read(sys.stdin.buffer)).strip():
        raise Failure(Exit.DATA, "the expression must be an argument, or come on standard input")
    show_term(session, session.call("evaluate", expression=expression))


@command(exits=BAD_VALUE)
@click.argument("file", type=click.File("rb"))
def eval_file(session: Session, file: BinaryIO) -> None:
    """Do as eval, with the expression in a file."""
    show_term(session, session.call("evaluate", expression=_read(file)))
