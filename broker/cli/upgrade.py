"""leveret-upgrade."""

from broker.cli.framework import UPGRADE, run_tool


def main() -> None:
    run_tool(UPGRADE, "Take a Leveret node out of service and back, for a rolling upgrade.")
