"""leveretctl."""

from broker.cli.framework import CTL, run_tool


def main() -> None:
    run_tool(CTL, "Manage a Leveret node: its users, vhosts, policies, queues and clients.")
