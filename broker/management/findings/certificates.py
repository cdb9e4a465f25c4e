"""Served certificates that are about to end, and renewals that did not take."""

from collections.abc import Iterable, Iterator
from typing import Final

from broker.calls.samples import TlsStatus
from broker.management.findings.finding import CRITICAL, WARNING, Finding, Subject, duration

DAY_S: Final = 86_400
NOTICE_MAX_S: Final = 14 * DAY_S
# Automatic renewal usually comes with a third of the life left, however short that is.
NOTICE_SHARE: Final = 0.25


def examine(nodes: Iterable[tuple[str, list[TlsStatus]]], now_ms: int) -> Iterator[Finding]:
    """One of each kind for a node, whose listeners often share their files."""
    for node, statuses in nodes:
        subject = Subject("node", None, node)
        if problem := next((one.problem for one in statuses if one.problem), None):
            summary = f"Node {node} serves its earlier TLS files, as the present ones fail: {problem}."
            remedy = (
                "Mend the files. They are then taken up within seconds; until then the node cannot restart."
            )
            yield Finding("tls_files", WARNING, summary, remedy, subject, node)
        ending = [(*found, one) for one in statuses if (found := _judge(one, now_ms / 1000))]
        for left_s, state, one in sorted(ending, key=lambda found: found[0])[:1]:
            summary = f"The certificate '{one.subject}', which {node} serves for {one.section}, {state}."
            remedy = f"Put a valid one in {one.file}. It is served within seconds, with no restart."
            yield Finding(
                "certificate_expiry", CRITICAL if left_s < DAY_S else WARNING, summary, remedy, subject, node
            )


def _judge(status: TlsStatus, now_s: float) -> tuple[float, str] | None:
    """For how long clients will still take it, and that in words. None if all is well."""
    left_s = status.not_after - now_s
    if now_s < status.not_before:
        return 0, f"is not valid for another {duration(status.not_before - now_s)}"
    if left_s < 0:
        return left_s, f"expired {duration(-left_s)} ago"
    if left_s < min(NOTICE_MAX_S, NOTICE_SHARE * (status.not_after - status.not_before)):
        return left_s, f"expires in {duration(left_s)}"
    return None
