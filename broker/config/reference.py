"""Writes the settings reference: `python -m broker.config.reference docs/configuration.rst`."""

import sys
from pathlib import Path

from broker.config.kinds import Secret
from broker.config.render import field_value
from broker.config.settings import Settings
from broker.config.table import SECTIONS
from broker.config.table.rows import Setting
from broker.config.terms import format_term

MARKER = ".. The rest is written by: python -m broker.config.reference docs/configuration.rst\n"
_TABLE_HEAD = ".. list-table::\n   :header-rows: 1\n   :widths: 30 15 15 40\n\n"


def with_reference(page: str) -> str:
    """The page, with a current reference after its marker."""
    parts = [page[: page.index(MARKER) + len(MARKER)]]
    for title, settings in SECTIONS.items():
        rows = [("Key", "Value", "Default", "Meaning"), *(_cells(row) for row in settings if row.meaning)]
        body = "".join("   * " + "\n     ".join(f"- {cell}".rstrip() for cell in row) + "\n" for row in rows)
        parts.append(f"{title}\n{'~' * len(title)}\n\n{_TABLE_HEAD}{body}")
    return "\n".join(parts)


def _cells(setting: Setting) -> tuple[str, str, str, str]:
    keys = setting.keys or (setting.classic[0].removeprefix("rabbit."),)
    return (
        ", ".join(f"``{key}``" for key in keys),
        setting.kind.description,
        _default(setting),
        setting.meaning,
    )


def _default(setting: Setting) -> str:
    value = None if setting.field.startswith("~") else field_value(Settings(), setting.field)
    if value in (None, "", (), {}) or isinstance(setting.kind, Secret):
        return ""
    term = setting.kind.to_term(value)
    items = term if isinstance(term, list) else [term]
    return ", ".join(f"``{item if isinstance(item, str) else format_term(item)}``" for item in items)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text()))
