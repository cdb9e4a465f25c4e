import time

PATIENCE_S = 30


def eventually(check, patience_s=PATIENCE_S):
    """Polls until `check` gives something true, and returns that."""
    deadline = time.monotonic() + patience_s
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
