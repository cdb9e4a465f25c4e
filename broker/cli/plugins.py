"""leveret-plugins."""

from broker.cli.framework import PLUGINS, run_tool


def main() -> None:
    run_tool(PLUGINS, "List, enable and disable a Leveret node's plugins.")
