"""What is wrong with the broker, in plain sentences. Windows are counted in samples, 5 s apart by default."""

from broker.management.findings.examiner import Examiner
from broker.management.findings.finding import Finding
from broker.management.findings.queues import Origin

__all__ = ["Examiner", "Finding", "Origin"]
