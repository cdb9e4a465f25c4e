"""On PYTHONPATH, this makes a function of the broker raise once, after it has done its work.

The file `fail` in the node's home names the function, and is removed when that has raised.
"""

import os
import sys
from pathlib import Path

SWITCH = Path(os.environ["HOME"], "fail")


def inject(owner, name):
    original = getattr(owner, name)

    def failing(*arguments, **options):
        result = original(*arguments, **options)
        if SWITCH.exists() and SWITCH.read_text() == name:
            SWITCH.unlink()
            raise RuntimeError(f"injected into {name}")
        return result

    setattr(owner, name, failing)


if any(word.endswith(("leveret-server", "broker.process.startup")) for word in sys.orig_argv):
    from broker.front.routes import Routes
    from broker.native.batch import Batch
    from broker.native.routes import RouteCache

    inject(Batch, "lend")
    inject(Batch, "take_tags")
    inject(Batch, "stamp")
    inject(RouteCache, "scatter")
    inject(RouteCache, "take_touched")
    inject(Routes, "place")
