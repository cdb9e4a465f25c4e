"""Figures as text."""

import math
import os
import platform
from collections.abc import Sequence

import psutil


def figure(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(decimals, 3)}f}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A reStructuredText simple table, with all columns but the first aligned right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]).rstrip()

    rule = line(["=" * width for width in widths])
    return "\n".join([rule, line(header), rule, *map(line, rows), rule])


def machine() -> str:
    cores, memory_gib = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    system = f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}"
    return f"{cores} {platform.machine()} cores, {memory_gib:.0f} GiB, {system}"
