"""Export and import."""

import glob
import json
import os
from typing import Final

import click

from broker.amqp.errors import AmqpError
from broker.cli.framework import command
from broker.cli.output import compact_json, show_message
from broker.cli.session import Exit, Failure, Session
from broker.config.errors import printable

SIZE_MAX: Final = 128 * 2**20
_format_option = click.option("--format", type=click.Choice(["json"], False), hidden=True, expose_value=False)


@command()
@click.argument("path", metavar="FILE|-")
@_format_option
def export_definitions(session: Session, path: str) -> None:
    """Write the users, vhosts, policies, queues, exchanges and bindings as JSON."""
    if path == "-":
        session.say(compact_json(session.call("export_definitions")))
        return
    session.banner(f'Exporting definitions in JSON to a file at "{path}" ...')
    text = json.dumps(session.call("export_definitions"), indent=2, ensure_ascii=False) + "\n"
    try:
        # It holds password hashes.
        with open(
            path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.write(text)
    except OSError as error:
        raise Failure(Exit.DATA, f"cannot write {path}: {error.strerror}") from None


def _read(path: str) -> bytes:
    try:
        with click.open_file(path, "rb") as file:
            data: bytes = file.read(SIZE_MAX + 1)
    except OSError as error:
        raise Failure(Exit.DATA, f"cannot read {path}: {error.strerror}") from None
    return data


@command()
@click.argument("path", default="-", metavar="[FILE|DIRECTORY]")
@click.option("--dry-run", is_flag=True, help="Name the problems and warnings, and change nothing.")
@click.option("--skip-if-unchanged", is_flag=True, help="Do nothing if the last such import was the same.")
@_format_option
def import_definitions(session: Session, path: str, dry_run: bool, skip_if_unchanged: bool) -> None:
    """Merge definitions into the node, unless any of them has a problem.

    A directory stands for its *.json files. Without a name, standard input is read.
    """
    source = "standard input" if path == "-" else f'a file at "{path}"'
    session.banner(f"{'Checking' if dry_run else 'Importing'} definitions in JSON from {source} ...")
    paths = sorted(glob.glob(os.path.join(glob.escape(path), "*.json"))) if os.path.isdir(path) else [path]
    documents = list(map(_read, paths))
    if not documents:
        raise Failure(Exit.DATA, f"{path} holds no *.json file")
    if path == "-" and not documents[0]:
        raise Failure(Exit.UNAVAILABLE, "no file is named, and standard input is empty")
    if sum(map(len, documents)) > SIZE_MAX:
        raise Failure(Exit.DATA, f"definitions may be at most {SIZE_MAX >> 20} MiB")
    # Each only where it is used, since an older node refuses what it does not know.
    options: dict[str, object] = {
        name: True
        for name, is_set in (("dry_run", dry_run), ("skip_if_unchanged", skip_if_unchanged))
        if is_set
    }
    if len(paths) > 1:
        options["names"] = [click.format_filename(one, shorten=True) for one in paths]
    try:
        warnings = session.call("import_definitions", documents=documents, **options)
    except AmqpError as error:
        raise _listed(session, error) from None
    for warning in warnings:
        session.warn(warning)
    done = (
        "The definitions can be imported; nothing is changed"
        if dry_run
        else "Successfully imported the definitions"
    )
    show_message(session, done, **({"warnings": warnings} if warnings else {}))


def _listed(session: Session, error: AmqpError) -> AmqpError:
    """Prints all its lines but the last, which is returned as the error."""
    if session.formatter == "json":
        return error
    *lines, last = error.reason.split("\n")
    for line in lines:
        click.echo(f"Error: {printable(line)}", err=True)
    return type(error)(last)
