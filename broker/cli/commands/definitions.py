"""Export and import."""

import glob
import json
import os
from typing import Final

import click

from broker.cli.framework import command
from broker.cli.output import compact_json, show_message
from broker.cli.session import Exit, Failure, Session

SIZE_MAX: Final = 128 * 2**20
_format_option = click.option("--format", type=click.Choice(["json"], False), hidden=True, expose_value=False)


@command()
@click.argument("path", metavar="FILE|-")
@_format_option
def export_definitions(session: Session, path: str) -> None:
    """Write the users, vhosts, policies, queues, exchanges and bindings as JSON."""
    if path == "-":
        click.echo(compact_json(session.call("export_definitions")))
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
@click.option("--skip-if-unchanged", is_flag=True, hidden=True, expose_value=False)
@_format_option
def import_definitions(session: Session, path: str) -> None:
    """Merge definitions into the node: all of them, or none.

    A directory stands for its *.json files. Without a name, standard input is read.
    """
    source = "standard input" if path == "-" else f'a file at "{path}"'
    session.banner(f"Importing definitions in JSON from {source} ...")
    paths = sorted(glob.glob(os.path.join(glob.escape(path), "*.json"))) if os.path.isdir(path) else [path]
    documents = list(map(_read, paths))
    if not documents:
        raise Failure(Exit.DATA, f"{path} holds no *.json file")
    if path == "-" and not documents[0]:
        raise Failure(Exit.UNAVAILABLE, "no file is named, and standard input is empty")
    if sum(map(len, documents)) > SIZE_MAX:
        raise Failure(Exit.DATA, f"definitions may be at most {SIZE_MAX >> 20} MiB")
    for warning in session.call("import_definitions", documents=documents):
        session.warn(warning)
    show_message(session, "Successfully imported the definitions")
