"""leveret-diagnostics."""

from broker.cli.framework import DIAGNOSTICS, run_tool


def main() -> None:
    run_tool(DIAGNOSTICS, "Check the health of a Leveret node, and look into it.")
