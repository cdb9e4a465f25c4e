"""Prints rows and values in the formats that --formatter names."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import click

from broker.cli.session import Session
from broker.config.errors import printable

FORMATTERS: Final = ("table", "json", "csv", "pretty_table", "erlang")
Row = dict[str, Any]


def compact_json(value: Any) -> str:
    return _without_escapes(json.dumps(value, separators=(",", ":"), ensure_ascii=False, sort_keys=True))


def _without_escapes(text: str) -> str:
    """JSON leaves some control characters bare, and a terminal would obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


# Columns whose words are atoms in Erlang.
_ATOMS: Final = {
    *("tags", "type", "state", "source_kind", "destination_kind", "activity_status"),
    *("node", "leader", "members", "online"),
}


def _term(value: Any, column: str = "") -> str:
    match value:
        case list() if column in ("arguments", "client_properties"):
            return _field_terms(value)
        case str() if column in _ATOMS:
            return _atom(value)
        case None:
            return "undefined"
        case dict():
            return "[" + ",".join(f"{{{_atom(key)},{_term(item)}}}" for key, item in value.items()) + "]"
        case list():
            return "[" + ",".join(_term(item, column) for item in value) + "]"
        case str():
            from broker.config.terms import Binary, format_term

            return format_term(Binary(value))
    return compact_json(value)


def _row_term(row: Row) -> str:
    return (
        "[" + ",".join(f"{{{_atom(column)},{_term(value, column)}}}" for column, value in row.items()) + "]"
    )


def _field_terms(fields: list[list[Any]]) -> str:
    """Of a table, [name, type, value] each; of an array, [type, value]."""
    terms = (
        [*map(_term, name), kind, _field_terms(value) if kind in ("table", "array") else _term(value)]
        for *name, kind, value in fields
    )
    return "[" + ",".join("{" + ",".join(parts) + "}" for parts in terms) + "]"


def _atom(name: str) -> str:
    is_bare = name.isascii() and name.replace("@", "_").isidentifier() and name[0].islower()
    return name if is_bare else "'" + compact_json(name)[1:-1].replace("'", "\\'") + "'"


def _field_table(triples: list[list[Any]]) -> str:
    """[name, type, value] triples, as RabbitMQ prints a field table."""
    return "[" + ",".join(f"{{{compact_json(name)},{_field(*rest)}}}" for name, *rest in triples) + "]"


def _field(kind: str, value: Any) -> str:
    if kind == "array":
        return "[" + ",".join(_field(*item) for item in value) + "]"
    return _field_table(value) if kind == "table" else "undefined" if value is None else compact_json(value)


def _map(value: Row) -> str:
    return "#{" + ",".join(f"{_term(key)} => {_term(item)}" for key, item in sorted(value.items())) + "}"


_CELLS: Final[Mapping[str, Callable[[Any], str]]] = {
    "arguments": _field_table,
    "client_properties": _field_table,
    "effective_policy_definition": _map,
    "protocol": lambda value: "{" + ",".join(map(str, value)) + "}" if isinstance(value, list) else value,
}


def _cell(column: str, value: Any) -> str:
    if special := _CELLS.get(column):
        return printable(special(value))
    match value:
        case list():
            return "[" + ", ".join(_cell("", item) for item in value) + "]"
        case dict():
            return (
                "["
                + ", ".join(f"{{{_cell('', key)}, {_cell('', item)}}}" for key, item in value.items())
                + "]"
            )
        case str():
            return printable(value)
    return compact_json(value)


def show_rows(session: Session, rows: Sequence[Row], columns: Sequence[str]) -> None:
    rows = [{column: "" if row.get(column) is None else row[column] for column in columns} for row in rows]
    if session.formatter == "json":
        lines = "\n,".join(
            _without_escapes(json.dumps(row, separators=(",", ":"), ensure_ascii=False)) for row in rows
        )
        session.write(f"[\n{lines}\n]\n" if rows else "[\n]\n")
    elif session.formatter == "erlang":
        session.write("[" + ",\n ".join(map(_row_term, rows)) + "]\n")
    elif rows:
        cells = [[_cell(column, value) for column, value in row.items()] for row in rows]
        session.write(_table(session, list(columns), cells) + "\n")


def _table(session: Session, columns: list[str], cells: list[list[str]]) -> str:
    header = [columns] if session.table_headers and not session.silent else []
    if session.formatter == "pretty_table":
        from tabulate import tabulate  # type: ignore[import-untyped]

        return str(tabulate(cells, columns if header else (), tablefmt="simple_grid", disable_numparse=True))
    if session.formatter == "csv":
        return "\n".join(
            ",".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in header + cells
        )
    return "\n".join(map("\t".join, header + cells))


def show_boxed(session: Session, rows: Sequence[Row], columns: Sequence[str]) -> None:
    """For the commands whose table RabbitMQ draws with lines, unless --formatter names another."""
    source = click.get_current_context().get_parameter_source("formatter")
    if source == click.core.ParameterSource.DEFAULT:
        session.formatter = "pretty_table"
    show_rows(session, rows, columns)


def show_value(session: Session, value: Any, *lines: str) -> None:
    """`lines` are how the same value is told to a person."""
    if session.formatter == "json":
        session.say(compact_json(value))
    elif session.formatter == "erlang":
        session.say(_term(value))
    else:
        session.say(*lines)


def show_message(session: Session, text: str, *, even_if_silent: bool = False, **details: Any) -> None:
    if even_if_silent or not session.silent or session.formatter == "json":
        show_value(session, {"result": "ok", "node": session.node, "message": text, **details}, text)


def show_term(session: Session, text: str) -> None:
    """An Erlang term. In JSON it is the `value`, with lists for its tuples."""
    if session.formatter != "json":
        return session.say(*text.splitlines())
    from broker.config.terms import Atom, Parser

    def plain(term: Any) -> Any:
        if isinstance(term, list | tuple):
            return list(map(plain, term))
        return {"true": True, "false": False}.get(term, term) if isinstance(term, Atom) else term

    show_value(session, {"result": "ok", "node": session.node, "value": plain(Parser(text, "").term())})
