class PerfError(Exception):
    """A run cannot go on. The text names the cause and is shown to the user as it is."""
