"""leveret-server."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Final

import click

from broker import PRODUCT, VERSION
from broker.config.environment import read_environment
from broker.config.errors import ConfigError
from broker.config.load import load_settings
from broker.node.kernel import require_kernel
from broker.process.errors import CrashLoop, StartError

# Long enough to report a port in use, and short enough for a script that must start the node's peers next.
DETACHED_WATCH_S: Final = 2.0
_STARTED: Final = "started"


def _detach() -> Callable[[str], None]:
    """Returns in the background, with a way to tell the foreground how the start went."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(writing)
        if select.select([reading], [], [], DETACHED_WATCH_S)[0]:
            outcome = os.fsdecode(os.read(reading, 65_536))
            if outcome != _STARTED:
                raise click.ClickException(outcome or "the node ended as it started; see its log")
        sys.exit(0)
    os.close(reading)
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    os.close(null)

    def report(outcome: str) -> None:
        with contextlib.suppress(OSError):
            os.write(writing, os.fsencode(outcome))

    return report


@click.command(context_settings={"help_option_names": ["--help", "-h"]})
@click.argument("start", type=click.Choice(["start"]), required=False, expose_value=False)
@click.option("-detached", "--detached", is_flag=True, help="Run in the background.")
@click.version_option(VERSION, message=f"{PRODUCT} %(version)s")
def main(detached: bool) -> None:
    """Run a Leveret node. RABBITMQ_* variables and rabbitmq.conf configure it."""
    # A script's `&` leaves SIGINT ignored. trio would set that again as it starts, and so drop a pending one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # It is slow to import, and in here a Ctrl-C meanwhile gives no traceback.
    from broker.cli.supervisor_process import run_node

    report = None
    try:
        require_kernel()
        environment = read_environment(os.environ)
        loaded = load_settings(environment)
        report = _detach() if detached else None
        run_node(environment, loaded, lambda banner: report(_STARTED) if report else click.echo(banner))
    except (ConfigError, StartError, CrashLoop) as error:
        if report:
            report(str(error))
        raise click.ClickException(str(error)) from None
