"""Work that logging must not wait for."""

import signal
import threading
from collections.abc import Callable


def start_thread(work: Callable[[], object]) -> None:
    """It takes no signals: the supervisor holds them back at times, and one here would end the process."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
