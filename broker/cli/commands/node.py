"""The node's state, settings, limits and log."""

import contextlib
from typing import Any, Final

import click

from broker import RABBITMQ_VERSION
from broker.amqp.errors import PreconditionFailed, Unimplemented
from broker.calls.operations import WrongState
from broker.cli.commands.membership import consensus_sections
from broker.cli.framework import BOTH, DIAGNOSTICS, PLUGINS, Exits, command
from broker.cli.output import Row, show_rows, show_term, show_value
from broker.cli.session import Exit, Session
from broker.config.limits import parse_bytes

BAD_VALUE: Final[Exits] = {PreconditionFailed: Exit.DATA}
_unit_option = click.option("--unit", default="gb", help="The unit of sizes, such as bytes, mb or gb.")


def _size(size: int, unit: str) -> str:
    if unit == "bytes":
        return f"{size} bytes"
    short = {"kilobytes": "kb", "megabytes": "mb", "gigabytes": "gb"}.get(unit, unit)
    try:
        return f"{round(size / parse_bytes('1' + short), 4)} {unit}"
    except ValueError:
        raise click.UsageError(f"'{unit}' is not a unit, such as bytes, mb or gb") from None


def listener_line(row: Row) -> str:
    return "Interface: {interface}, port: {port}, protocol: {protocol}, purpose: {purpose}".format_map(row)


def alarm_line(row: Row) -> str:
    return f"{'Memory' if row['resource'] == 'memory' else 'Free disk space'} alarm on node {row['node']}"


def sections(content: dict[str, list[str]]) -> list[str]:
    return [line for title, lines in content.items() for line in (title, "", *(lines or ["(none)"]), "")][:-1]


def _tag_lines(tags: dict[str, str]) -> list[str]:
    return [f"{name}: {value}" for name, value in dict(tags).items()]


def _memory_shares(memory: dict[str, Any]) -> dict[str, Row]:
    total = memory["total"]["rss"] or 1
    parts = sorted(((size, name) for name, size in memory.items() if isinstance(size, int)), reverse=True)
    return {name: {"bytes": size, "percentage": round(size / total * 100, 2)} for size, name in parts}


def _memory_lines(memory: dict[str, Any], unit: str, percent: str = " %") -> list[str]:
    shares = _memory_shares(memory).items()
    return [f"{name}: {_size(one['bytes'], unit)} ({one['percentage']}{percent})" for name, one in shares]


@command(*BOTH)
@_unit_option
def status(session: Session, unit: str) -> None:
    """Show the node's version, files, alarms, memory, disk space and listeners."""
    session.banner(f"Status of node {session.node} ...")
    state = session.call("status")
    share = state["vm_memory_high_watermark_setting"].get("relative")
    limit = _size(state["vm_memory_high_watermark_limit"], unit)
    labels = {
        "OS PID": "pid",
        "OS": "os",
        "Uptime (seconds)": "uptime",
        "Product name": "product_name",
        "Product version": "product_version",
        "RabbitMQ version": "rabbitmq_version",
        "Node name": "node",
        "Workers": "workers",
    }
    content = {
        "Runtime": [
            *(f"{label}: {state[key]}" for label, key in labels.items()),
            f"Is under maintenance?: {str(state['is_under_maintenance']).lower()}",
        ],
        "Plugins": [
            f"Enabled plugin file: {state['enabled_plugin_file']}",
            "Enabled plugins:",
            *(f" * {name}" for name in state["active_plugins"]),
        ],
        "Data directory": [f"Node data directory: {state['data_directory']}"],
        "Config files": [f" * {path}" for path in state["config_files"]],
        "Log file(s)": [f" * {path}" for path in state["log_files"]],
        "Alarms": list(map(alarm_line, state["alarms"])),
        "Tags": _tag_lines(state.get("tags", {})),
        "Memory": [
            f"Total memory used: {_size(state['memory']['total']['rss'], unit)}",
            f"Calculation strategy: {state['vm_memory_calculation_strategy']}",
            "Memory high watermark setting: "
            + (limit if share is None else f"{share} of available memory")
            + f", computed to: {limit}",
            *_memory_lines(state["memory"], unit),
        ],
        "File Descriptors": [
            "Total: {total_used}, limit: {total_limit}".format_map(state["file_descriptors"])
        ],
        "Free Disk Space": [
            f"Low free disk space watermark: {_size(state['disk_free_limit'], unit)}",
            f"Free disk space: {_size(state['disk_free'], unit)}",
        ],
        "Totals": [
            f"{name.replace('_', ' ').capitalize()}: {count}" for name, count in state["totals"].items()
        ],
        "Listeners": list(map(listener_line, state["listeners"])),
    }
    show_value(session, state, *sections(content))


@command(DIAGNOSTICS)
@_unit_option
def memory_breakdown(session: Session, unit: str) -> None:
    """Show the memory that each of the node's processes uses."""
    session.banner(f"Reporting memory breakdown on node {session.node} ...")
    memory = session.call("status")["memory"]
    shares = _memory_shares(memory)
    if session.formatter == "csv":
        row = {f"{name}.{key}": value for name, share in shares.items() for key, value in share.items()}
        show_rows(session, [row], list(row))
    else:
        show_value(session, shares, *_memory_lines(memory, unit, "%"))


@command(*BOTH)
def cluster_status(session: Session) -> None:
    """Show the cluster's name, nodes, alarms and listeners."""
    session.banner(f"Cluster status of node {session.node} ...")
    state = {"cpu_cores": {}, "cluster_tags": [], "feature_flags": []} | session.call("cluster_status")
    with contextlib.suppress(WrongState, Unimplemented):  # A stopped member, or an older one.
        state |= session.call("describe_cluster")
    content = {
        "Basics": [
            f"Cluster name: {state['cluster_name']}",
            f"Total CPU cores available cluster-wide: {sum(state['cpu_cores'].values())}",
        ],
        "Cluster Tags": _tag_lines(state["cluster_tags"]),
        "Disk Nodes": state["disk_nodes"],
        **({"RAM Nodes": state["ram_nodes"]} if state["ram_nodes"] else {}),
        "Running Nodes": state["running_nodes"],
        "Versions": [
            f"{node}: {one['rabbitmq_name']} {one['product_version']}, as RabbitMQ {one['rabbitmq_version']}"
            for node, one in state["versions"].items()
        ],
        **({"Nodes To Upgrade": state["older_nodes"]} if state.get("older_nodes") else {}),
        "CPU Cores": [f"Node: {node}, available CPU cores: {n}" for node, n in state["cpu_cores"].items()],
        "Maintenance status": [
            f"Node: {node}, status: {one}" for node, one in state["maintenance_status"].items()
        ],
        "Alarms": list(map(alarm_line, state["alarms"])),
        "Network Partitions": [
            f"Node {node} cannot communicate with {', '.join(others)}"
            for node, others in state["partitions"].items()
        ],
        "Listeners": [
            f"Node: {node}, i{listener_line(row)[1:]}"
            for node, rows in state["listeners"].items()
            for row in rows
        ],
        "Feature flags": ["Flag: {name}, state: {state}".format_map(one) for one in state["feature_flags"]],
    }
    show_value(session, state, *sections(content | consensus_sections(state)))


@command()
@click.argument("name")
def set_cluster_name(session: Session, name: str) -> None:
    """Set the name that clients are told in connection.start."""
    session.banner(f"Setting cluster name to {name} ...")
    session.call("set_global_parameter", name="cluster_name", value=name)


@command(*BOTH, PLUGINS)
def version(session: Session) -> None:
    """Show the RabbitMQ version that these tools follow. Leveret's own is in status."""
    show_value(
        session,
        {"result": "ok", "node": session.node, "value": {"version": RABBITMQ_VERSION}},
        RABBITMQ_VERSION,
    )


@command(DIAGNOSTICS)
def server_version(session: Session) -> None:
    """Show the RabbitMQ version that the node follows."""
    session.banner(f"Asking node {session.node} for its RabbitMQ version...")
    number = session.call("ping")["rabbitmq_version"]
    show_value(session, {"result": "ok", "value": number}, number)


@command(*BOTH)
def environment(session: Session) -> None:
    """Show the effective settings as Erlang terms, without secrets."""
    session.banner(f"Application environment of node {session.node} ...")
    text = session.call("environment")
    show_term(session, text)


def _value_after(word: str, words: tuple[str, ...]) -> tuple[str, bool]:
    if words[:-1] not in ((), (word,)):
        raise click.UsageError(f"give one value, with or without '{word}' before it")
    return words[-1], len(words) == 2


@command(exits=BAD_VALUE)
@click.argument("words", nargs=-1, required=True, metavar="FRACTION | absolute SIZE")
def set_vm_memory_high_watermark(session: Session, words: tuple[str, ...]) -> None:
    """Set the memory use that blocks publishers, until the next start."""
    value, absolute = _value_after("absolute", words)
    session.banner(f"Setting memory threshold on {session.node} to {value} ...")
    session.call("set_vm_memory_high_watermark", value=value, absolute=absolute)


@command(exits=BAD_VALUE)
@click.argument("words", nargs=-1, required=True, metavar="SIZE | mem_relative FRACTION")
def set_disk_free_limit(session: Session, words: tuple[str, ...]) -> None:
    """Set the free disk space below which publishers are blocked, until the next start."""
    value, relative = _value_after("mem_relative", words)
    session.banner(f"Setting disk free limit on {session.node} to {value}{' times the RAM' * relative} ...")
    session.call("set_disk_free_limit", value=value, relative=relative)


@command(*BOTH)
def activate_free_disk_space_monitoring(session: Session) -> None:
    """Let low disk space block publishers again."""
    session.banner(f"[Re-]activating free disk space monitoring on node {session.node}...")
    session.call("watch_disk_space", watch=True)


@command(*BOTH)
def deactivate_free_disk_space_monitoring(session: Session) -> None:
    """Raise no disk alarm, until the next start."""
    session.banner(f"Deactivating free disk space monitoring on node {session.node}...")
    session.call("watch_disk_space", watch=False)
