"""Draws a comparison's ratios: `python -m perf.chart results.json > chart.svg`."""

import math
import sys
from pathlib import Path
from typing import Final

import msgspec

from perf.compare import Comparison
from perf.report import figure
from perf.workloads import GROUPS

WIDTH: Final = 760
ROW_HEIGHT: Final = 24
TOP, LEFT, RIGHT = 56, 110, 70
TICKS: Final = (0.5, 1, 2, 5, 10, 20, 50, 100, 200)
REACHED, MISSED, INK, RULE = "#2a7d62", "#c47a1d", "#222222", "#dddddd"


def _x(ratio: float) -> float:
    share = math.log(max(ratio, TICKS[0]) / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + min(share, 1) * (WIDTH - LEFT - RIGHT), 1)


def draw(comparison: Comparison) -> str:
    ours, theirs = (comparison.brokers[name].medians for name in ("leveret", "rabbitmq"))
    rows = [
        (workload.name, ours[workload.name].rate / theirs[workload.name].rate, goal.bound)
        for workload in GROUPS["all"]
        for goal in workload.goals
        if (goal.peer, goal.measure) == ("rabbitmq", "rate") and workload.name in ours.keys() & theirs.keys()
    ]
    bottom = TOP + len(rows) * ROW_HEIGHT
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 12}" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Leveret\'s rate as a multiple of RabbitMQ\'s. '
        "The black mark is the goal.</text>",
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{_x(tick)} {TOP - 6}V{bottom}" stroke="{RULE}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{TOP - 12}" text-anchor="middle">{tick:g}x</text>')
    for number, (name, ratio, target) in enumerate(rows):
        y, colour = TOP + number * ROW_HEIGHT, REACHED if ratio >= target else MISSED
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{name}</text>',
            f'<path d="M{LEFT} {y + 12}H{_x(ratio)}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{_x(target)} {y + 2}v20" stroke="{INK}" stroke-width="2"/>',
            f'<text x="{_x(max(ratio, target)) + 6}" y="{y + 16}">{figure(ratio)}x</text>',
        ]
    size = f'width="{WIDTH}" height="{bottom + 12}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Comparison)))
