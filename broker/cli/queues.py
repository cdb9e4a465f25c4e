"""leveret-queues."""

from broker.cli.framework import QUEUES, run_tool


def main() -> None:
    run_tool(QUEUES, "Look into the queues of a Leveret node, and at their replicas.")
