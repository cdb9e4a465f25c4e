"""A comparison's results side by side, and judged against each workload's goals."""

from collections.abc import Iterator
from dataclasses import replace

from perf import report
from perf.compare import BASELINE, Comparison
from perf.report import figure
from perf.runs import Result
from perf.workloads import GROUPS, Goal, Workload

NAMES = {"leveret": "Leveret", BASELINE: "baseline", "rabbitmq": "RabbitMQ", "nats": "NATS"}
MEASURES = {
    "rate": "rate",
    "broker_cpu_us": "CPU",
    "p99_us": "p99",
    "syncs_per_1000": "syncs",
}


def render(comparison: Comparison, workloads: list[Workload]) -> str:
    products = ", ".join(dict.fromkeys(results.product for results in comparison.brokers.values()))
    method = f"median of {comparison.repeats} × {comparison.seconds:g} s after a warm-up"
    if comparison.nodes > 1:
        products += f", {comparison.nodes} nodes each,"
        # Their goals are for one node.
        workloads = [one if one.nodes > 1 else replace(one, goals=()) for one in workloads]
    sections = [f"{products} on {comparison.machine}; {method}."]
    for group, members in GROUPS.items():
        names = {workload.name for workload in members}
        if chosen := [workload for workload in workloads if workload.name in names and group != "all"]:
            if rows := [row for workload in chosen for row in _ratio_rows(comparison, workload)]:
                header = ["Workload", "Measure", "Beside", "Leveret", "Theirs", "Ratio", "Goal", "Reached"]
                sections.append(report.table(header, rows))
            sections.append(_detail_table(comparison, chosen))
    return "\n\n".join(sections)


def _took_part(comparison: Comparison, workload: Workload) -> dict[str, Result | None]:
    """With None for one that failed."""
    return {
        label: results.medians.get(workload.name)
        for label in NAMES
        if (results := comparison.brokers.get(label))
        and (workload.name in results.medians or workload.name in results.failures)
    }


def _ratio_rows(comparison: Comparison, workload: Workload) -> Iterator[list[str]]:
    """One for each goal, and one for the rate of each peer that has no goal."""
    results = _took_part(comparison, workload)
    if "leveret" not in results:
        return
    for peer in results:
        goals = [goal for goal in workload.goals if goal.peer == peer]
        if not goals and peer != "leveret" and not workload.load.publish_rate:
            goals = [Goal(0, peer)]
        for goal in goals:
            yield [workload.name, MEASURES[goal.measure], *_judged(goal, results["leveret"], results[peer])]


def _judged(goal: Goal, ours: Result | None, theirs: Result | None) -> list[str]:
    figures = [figure(getattr(one, goal.measure)) if one else "failed" for one in (ours, theirs)]
    sign = "≥" if goal.measure == "rate" else "≤"
    if goal.peer == "leveret":
        reached = ours and getattr(ours, goal.measure) <= goal.bound
        return ["", figures[0], "", "", f"{sign} {goal.bound:,g}", "yes" if reached else "no"]
    ratio = verdict = ""
    if ours and theirs and getattr(theirs, goal.measure):
        times = getattr(ours, goal.measure) / getattr(theirs, goal.measure)
        ratio = f"{figure(times)}x"
        if goal.bound:
            verdict = (
                "yes" if (times >= goal.bound if goal.measure == "rate" else times <= goal.bound) else "no"
            )
    return [NAMES[goal.peer], *figures, ratio, f"{sign} {goal.bound:.3g}x" if goal.bound else "", verdict]


def _detail_table(comparison: Comparison, workloads: list[Workload]) -> str:
    header = ["Workload", "Broker", "msg/s", "p50, µs", "p99, µs", "CPU, µs/msg", "Generator, µs/msg"]
    rows = [
        [workload.name, NAMES[label], *(median.cells() if median else ["failed", "", "", "", ""])]
        for workload in workloads
        for label, median in _took_part(comparison, workload).items()
    ]
    return report.table(header, rows)
