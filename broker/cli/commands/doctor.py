"""What is wrong with the broker."""

import sys
from typing import Any, Final

from broker.cli.framework import BOTH, command
from broker.cli.output import Row, show_rows
from broker.cli.session import Exit, Session

WATCHED_SAMPLES: Final = 8
WATCHED_INTERVAL_S: Final = 1.0
_COLUMNS: Final = ["id", "kind", "severity", "summary", "remedy", "object", "node", "since"]


def _watch(session: Session) -> list[Row]:
    """With no management process, nobody has been sampling."""
    import trio

    from broker.management.monitor import Monitor

    async def perform(operation: str, /, **arguments: Any) -> Any:
        return session.call(operation, **arguments)

    async def watch() -> list[Row]:
        monitor = Monitor(perform)
        for number in range(WATCHED_SAMPLES):
            await trio.sleep(WATCHED_INTERVAL_S if number else 0)
            await monitor.tick()
        return [one.row() for one in monitor.findings]

    session.banner(
        f"No management process runs, so watching for {(WATCHED_SAMPLES - 1) * WATCHED_INTERVAL_S:.0f} s ..."
    )
    return trio.run(watch)


@command(*BOTH)
def doctor(session: Session) -> None:
    """Say what is wrong, worst first, and what to do about it. Exits with 69 if anything is critical."""
    session.banner(f"Examining node {session.node} ...")
    findings = session.call("list_findings")
    if findings is None:
        findings = _watch(session)
    if not session.is_plain:
        show_rows(session, findings, _COLUMNS)
    elif not findings:
        session.say("Nothing is wrong.")
    for finding in findings if session.is_plain else ():
        summary, remedy = f"{finding['severity'].upper()}: {finding['summary']}", finding["remedy"]
        session.say("", summary, f"  {remedy}")
    if any(finding["severity"] == "critical" for finding in findings):
        sys.exit(Exit.UNAVAILABLE)
