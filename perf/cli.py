"""The leveret-perf command."""

import functools
import re
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import click
import msgspec
from click.core import ParameterSource
from pamqp.common import FieldTable, FieldValue

from perf import (
    compare,
    comparison_tables,
    cores,
    failover,
    generate,
    hop,
    jobs,
    scale,
    soak,
    stalls,
    workloads,
)
from perf.address import Address
from perf.errors import PerfError
from perf.nodes import BROKERS, Setup
from perf.templates import STAMP_SIZE

CLIENTS = click.IntRange(0, 10_000)
WINDOW = click.IntRange(0, 10_000_000)
COUNT = click.IntRange(0, 2**62)
DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path)
Command = Callable[..., None]


class Number(click.FloatRange):
    """Within bounds, which FloatRange alone does not ask of NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if number != number:
            self.fail(f"{value} is not a number.", param, ctx)
        return number


RATE = Number(0.001, 1e9)
SECONDS = Number(0.01, 1e8)


def _progress(line: str) -> None:
    click.echo(line, err=True)


def _table(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> FieldTable:
    def typed(value: str) -> FieldValue:
        if re.fullmatch(r"-?[0-9]{1,18}", value):
            return int(value)
        return {"true": True, "false": False}.get(value, value)

    pairs = [pair.partition("=") for text in texts for pair in text.split(",")]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise click.BadParameter("expected name=value,name=value")
    return {name.strip(): typed(value.strip()) for name, _, value in pairs}


@click.group(invoke_without_command=True, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="leveret")
@click.option("-h", "--uri", default="amqp://localhost", help="The broker, as amqp:// or amqps://.")
@click.option("-x", "--producers", type=CLIENTS, default=1, help="Producers, a connection each.")
@click.option("-y", "--consumers", type=CLIENTS, default=1, help="Consumers, a connection each.")
@click.option("-u", "--queue", help="Queue names, with commas. Without any, each consumer gets its own.")
@click.option("-qp", "--queue-pattern", help="Queue names as a pattern, such as q-%d.")
@click.option("-F", "-qpf", "--queue-pattern-from", type=COUNT, help="The pattern's first number.")
@click.option("-T", "-qpt", "--queue-pattern-to", type=COUNT, help="The pattern's last number.")
@click.option("-qa", "--queue-args", multiple=True, callback=_table, help="Queue arguments: name=value,...")
@click.option("-qq", "--quorum-queue", is_flag=True, help="Declare quorum queues.")
@click.option("-ad", "--auto-delete", type=bool, default=True, help="Declare auto-delete queues.")
@click.option("-p", "--predeclared", is_flag=True, help="Declare and bind nothing.")
@click.option("-e", "--exchange", help="The exchange. By default named after its type; with -p, none.")
@click.option("-t", "--type", "exchange_type", default="direct", help="The exchange's type.")
@click.option("-k", "--routing-key", help="One routing key for all. By default, each queue's name.")
@click.option("-s", "--size", type=click.IntRange(0, 2**29), default=STAMP_SIZE, help="Body size in bytes.")
@click.option(
    "-f", "--flag", type=click.Choice(["persistent", "mandatory"]), multiple=True, help="Repeatable."
)
@click.option("-c", "--confirm", type=WINDOW, default=0, help="Use confirms, with this many outstanding.")
@click.option("-q", "--qos", type=click.IntRange(0, 65535), default=0, help="Prefetch of each consumer.")
@click.option("-a", "--autoack", is_flag=True, help="Consume without acks.")
@click.option("-A", "--multi-ack-every", type=WINDOW, default=0, help="Ack this many messages at once.")
@click.option("-r", "--rate", type=RATE, help="Messages a second from each producer.")
@click.option("-R", "--consumer-rate", type=RATE, help="Messages a second for each consumer.")
@click.option("-C", "--pmessages", type=COUNT, default=0, help="Messages that each producer sends.")
@click.option("-D", "--cmessages", type=COUNT, default=0, help="Messages that each consumer takes.")
@click.option("-z", "--time", "seconds", type=Number(0, 1e8), default=0, help="Seconds to run.")
@click.option("-i", "--interval", type=SECONDS, default=1, help="Seconds between progress lines.")
@click.option("-d", "--id", "label", help="A label for each line of output.")
@click.option("--window", type=WINDOW, default=0, help="Undelivered messages allowed to each producer.")
@click.pass_context
def leveret_perf(
    context: click.Context, /, uri: str, seconds: float, interval: float, label: str | None, **flags: Any
) -> None:
    """Put load on any AMQP 0-9-1 broker. A limit of 0 means none.

    The commands below start brokers of their own, and take none of these options.
    """
    if context.invoked_subcommand:
        if any(context.get_parameter_source(name) == ParameterSource.COMMANDLINE for name in context.params):
            raise click.UsageError(f"'{context.invoked_subcommand}' must come first, before its own options")
        return
    options = generate.Options(**flags)
    faults = generate.generate(
        Address.parse(uri),
        generate.plan(options),
        predeclared=options.predeclared,
        seconds=seconds,
        interval_s=interval,
        say=lambda line: click.echo(f"id: {label}, {line}" if label else line),
    )
    if faults:
        raise PerfError("; ".join(faults))


def _leveret_options(command: Command) -> Command:
    for option in (
        click.option("--directory", type=DIRECTORY, help="Where to keep the brokers' data meanwhile."),
        click.option("--workers", type=click.IntRange(1, 256), help="Leveret's worker count."),
        click.option("--leveret", type=DIRECTORY, help="The virtual environment of another Leveret to run."),
    ):
        command = option(command)
    return command


def _starts_brokers(command: Command) -> Command:
    """Adds the options that choose brokers, and passes them on as one `setup`."""

    @click.option(
        "--rabbitmq", type=DIRECTORY, help="Where RabbitMQ is installed. Without it, only Leveret runs."
    )
    @click.option("--only", type=click.Choice(list(BROKERS)), help="Run one broker.")
    @_leveret_options
    @functools.wraps(command)
    def with_setup(
        rabbitmq: Path | None,
        only: str | None,
        workers: int | None,
        directory: Path | None,
        leveret: Path | None,
        **rest: Any,
    ) -> None:
        if only == "rabbitmq" and not rabbitmq:
            raise click.UsageError("--only rabbitmq needs --rabbitmq DIRECTORY")
        brokers = (only,) if only else tuple(BROKERS) if rabbitmq else ("leveret",)
        command(Setup(brokers, rabbitmq, workers, directory, leveret_home=leveret), **rest)

    return with_setup


_json_option = click.option(
    "--json", "json_file", type=click.File("wb", lazy=False), help="Also write the figures to this file."
)


def _write_json(file: IO[bytes] | None, results: object) -> None:
    if file:
        file.write(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


@leveret_perf.command("compare", epilog=f"NAMES: {', '.join(workloads.BY_NAME)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(workloads.BY_NAME)), metavar="[NAMES]...")
@click.option("--seconds", type=SECONDS, default=3, help="The length of each run.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, help="Runs to take the median of.")
@click.option(
    "--nodes", type=click.IntRange(1, 5), default=1, help="Run each broker as a cluster this large."
)
@click.option("--nats", type=PROGRAM, help="The nats-server program, to run the plain workloads on too.")
@_json_option
@_starts_brokers
def compare_command(
    setup: Setup,
    names: tuple[str, ...],
    seconds: float,
    repeats: int,
    nodes: int,
    nats: Path | None,
    json_file: IO[bytes] | None,
) -> None:
    """Run workloads (by default the main group) on Leveret and its peers in turn."""
    if nats and nodes > 1:
        raise click.UsageError("--nats is for single nodes")
    chosen = workloads.select(names or ("main",))
    comparison = compare.compare(replace(setup, nats_server=nats), chosen, seconds, repeats, nodes, _progress)
    click.echo(comparison_tables.render(comparison, chosen))
    _write_json(json_file, comparison)
    if failed := sum(len(results.failures) for results in comparison.brokers.values()):
        raise PerfError(f"{failed} of the workloads failed")


@leveret_perf.command("cores", epilog=f"ROWS: {', '.join(cores.ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(cores.ROWS)), metavar="[ROWS]...")
@click.option(
    "--workers", type=click.IntRange(1, 64), multiple=True, default=cores.WORKERS, help="Repeatable."
)
@click.option("--scale", type=Number(0.01, 100), default=1, help="Multiplies each row's count or length.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, help="Runs to take the median of.")
@click.option("--leveret", type=DIRECTORY, help="The virtual environment of another Leveret to run.")
@_json_option
def cores_command(
    rows: tuple[str, ...],
    workers: tuple[int, ...],
    scale: float,
    repeats: int,
    leveret: Path | None,
    json_file: IO[bytes] | None,
) -> None:
    """Count syncs, wake-ups, CPU time and memory with few workers and with many."""
    setup = Setup(("leveret",), leveret_home=leveret)
    runs = cores.measure(setup, list(rows or cores.ROWS), list(workers), scale, repeats, _progress)
    click.echo(cores.render(runs))
    _write_json(json_file, runs)


@leveret_perf.command("failover")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, help="Runs of each fault.")
@_json_option
@_starts_brokers
def failover_command(setup: Setup, repeats: int, json_file: IO[bytes] | None) -> None:
    """Kill and freeze the leader's node of a quorum queue, and time how long confirms pause."""
    pauses = failover.measure(setup, repeats, _progress)
    click.echo(failover.render(pauses))
    _write_json(json_file, pauses)


@leveret_perf.command("hop")
@click.option("--seconds", type=SECONDS, default=2, help="The length of each run.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, help="Runs to take the median of.")
@_json_option
def hop_command(seconds: float, repeats: int, json_file: IO[bytes] | None) -> None:
    """Measure what it costs Leveret to pass a message between two workers."""
    costs = hop.measure(Setup(("leveret",)), seconds, repeats, _progress)
    click.echo(hop.render(costs))
    _write_json(json_file, costs)


@leveret_perf.command("scale", epilog=f"ROWS: all, {', '.join(scale.ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(["all", *scale.ROWS]), metavar="[ROWS]...")
@click.option("--count", type=click.IntRange(1, 10**9), help="Messages, connections or queues for each row.")
@_json_option
@_starts_brokers
def scale_command(
    setup: Setup, rows: tuple[str, ...], count: int | None, json_file: IO[bytes] | None
) -> None:
    """Measure start-up, memory, backlogs and restarts. The three longest rows run only when named."""
    names = [
        name for name, row in scale.ROWS.items() if {name, "all"} & set(rows) or (row.by_default and not rows)
    ]
    brokers = scale.measure(setup, names, count, _progress)
    click.echo(scale.render(brokers))
    _write_json(json_file, brokers)
    if failed := sum(len(results.failures) for results in brokers.values()):
        raise PerfError(f"{failed} of the rows failed")


@leveret_perf.command("stalls", epilog=f"JOBS: all, {', '.join(jobs.JOBS)}.")
@click.argument("names", nargs=-1, type=click.Choice(["all", *jobs.JOBS]), metavar="[JOBS]...")
@click.option("--count", type=click.IntRange(10, 10**9), help="Messages or queues for the larger size.")
@click.option("--nodes", type=click.IntRange(1, 5), default=1, help="Run Leveret as a cluster this large.")
@_json_option
@_leveret_options
def stalls_command(
    names: tuple[str, ...],
    count: int | None,
    nodes: int,
    json_file: IO[bytes] | None,
    leveret: Path | None,
    workers: int | None,
    directory: Path | None,
) -> None:
    """Time how long large jobs hold up other clients. Those that need a cluster run only when named."""
    chosen = [
        name
        for name, job in jobs.JOBS.items()
        if {name, "all"} & set(names) or (job.nodes == 1 and not names)
    ]
    setup = Setup(("leveret",), None, workers, directory, leveret_home=leveret)
    results = stalls.measure(setup, chosen, count, nodes, _progress)
    click.echo(stalls.render(results))
    _write_json(json_file, results)
    if failed := sum(bool(result.failure) for result in results):
        raise PerfError(f"{failed} of the runs failed")


@leveret_perf.command("soak")
@click.option("--minutes", type=Number(0.001, 1e6), default=20, help="How long each broker runs.")
@click.option("--interval", type=SECONDS, default=10, help="Seconds between samples.")
@click.option("--rate", type=RATE, default=10_000, help="Messages a second of steady load.")
@_json_option
@_starts_brokers
def soak_command(
    setup: Setup, minutes: float, interval: float, rate: float, json_file: IO[bytes] | None
) -> None:
    """Churn connections and queues under load, and print memory, descriptors and disk over time."""
    brokers = {
        broker: soak.soak(setup, broker, seconds=minutes * 60, interval_s=interval, rate=rate, say=_progress)
        for broker in setup.brokers
    }
    click.echo(soak.render(brokers))
    _write_json(json_file, brokers)


def main() -> None:
    _, descriptors_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors_max, descriptors_max))
    # Like Ctrl-C, these must stop the brokers that were started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        leveret_perf()
    except PerfError as error:
        sys.exit(f"leveret-perf: {error}")
