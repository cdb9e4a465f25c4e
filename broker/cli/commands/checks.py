"""Health checks. One that fails exits with 69."""

import socket
from typing import Any, Final, NoReturn

import click

from broker.cli.commands.lifecycle import has_started
from broker.cli.commands.node import alarm_line, listener_line
from broker.cli.framework import BOTH, DIAGNOSTICS, UPGRADE, command
from broker.cli.output import Row, show_message, show_rows, show_value
from broker.cli.session import Exit, Failure, Session

CONNECT_TIMEOUT_S: Final = 10.0
_PROTOCOL_SPELLINGS: Final = {
    **dict.fromkeys(("amqp091", "amqp0.9.1", "amqp0-9-1", "amqp0_9_1"), "amqp"),
    **dict.fromkeys(("amqps", "amqp091/ssl", "amqp+tls", "amqp/tls", "amqp+ssl"), "amqp/ssl"),
    **dict.fromkeys(("http_api", "management", "management_ui", "ui"), "http"),
    **dict.fromkeys(("prometheus", "http+prometheus"), "http/prometheus"),
    **dict.fromkeys(("distribution", "cli"), "clustering"),
}


def _fail(text: str, **details: Any) -> NoReturn:
    raise Failure(Exit.UNAVAILABLE, text, **details)


@command(*BOTH)
def ping(session: Session) -> None:
    """Check that the node's process answers, even after stop_app."""
    session.banner(f"Will ping {session.node}. This only checks that its process runs and answers.")
    session.call("ping")
    show_message(session, "Ping succeeded", even_if_silent=True)


@command(*BOTH)
def node_health_check(session: Session) -> None:
    """Check only that the node answers, as in RabbitMQ. See leveret-diagnostics."""
    session.banner("This command checks nothing but that the node answers. Use leveret-diagnostics instead.")
    session.call("ping")


def _running_text(session: Session, running: bool) -> str:
    state = "is fully booted and running" if running else "is not running or has not fully booted yet"
    return f"RabbitMQ on node {session.node} {state}"


@command(DIAGNOSTICS)
def check_running(session: Session) -> None:
    """Check that the node serves clients."""
    session.banner(f"Checking if RabbitMQ is running on node {session.node} ...")
    if not has_started(session):
        _fail(_running_text(session, False))
    show_message(session, _running_text(session, True), even_if_silent=True)


@command(DIAGNOSTICS)
def is_running(session: Session) -> None:
    """Say whether the node serves clients."""
    session.banner(f"Asking node {session.node} for its status ...")
    running = has_started(session)
    text = _running_text(session, running)
    show_value(session, {"result": running, "message": text}, text)


@command(DIAGNOSTICS)
def is_booting(session: Session) -> None:
    """Say whether the node is starting."""
    session.banner(f"Asking node {session.node} for its boot status ...")
    starting = session.call("ping")["starting"]
    state = "is booting" if starting else "is fully booted or stopped"
    text = f"RabbitMQ on node {session.node} {state}"
    show_value(session, {"result": starting, "message": text}, text)


@command(DIAGNOSTICS)
def alarms(session: Session) -> None:
    """List the alarms that are in effect."""
    session.banner(f"Asking node {session.node} to report any known resource alarms ...")
    rows = session.call("list_alarms")
    lines = list(map(alarm_line, rows)) or [f"Node {session.node} reported no alarms, local or clusterwide"]
    show_value(session, {"result": "ok", "node": session.node, "alarms": rows}, *lines)


def _require_no_alarms(session: Session, rows: list[Row], none_text: str) -> None:
    if rows:
        _fail("; ".join(map(alarm_line, rows)), alarms=rows)
    show_message(session, f"Node {session.node} reported {none_text}")


@command(DIAGNOSTICS)
def check_alarms(session: Session) -> None:
    """Check that no node has an alarm."""
    session.banner(f"Asking node {session.node} to report any known resource alarms ...")
    _require_no_alarms(session, session.call("list_alarms"), "no alarms, local or clusterwide")


@command(DIAGNOSTICS)
def check_local_alarms(session: Session) -> None:
    """Check that this node has no alarm."""
    session.banner(f"Asking node {session.node} to report any local resource alarms ...")
    rows = [row for row in session.call("list_alarms") if row["node"] == session.node]
    _require_no_alarms(session, rows, "no local alarms")


@command(DIAGNOSTICS)
def listeners(session: Session) -> None:
    """List what the node listens on."""
    session.banner(f"Asking node {session.node} to report its protocol listeners ...")
    rows = session.call("list_listeners")
    if session.formatter in ("csv", "pretty_table"):
        show_rows(session, rows, ("node", "protocol", "interface", "port", "purpose"))
    else:
        show_value(
            session, {"result": "ok", "node": session.node, "listeners": rows}, *map(listener_line, rows)
        )


@command(DIAGNOSTICS)
@click.argument("port", type=int)
def check_port_listener(session: Session, port: int) -> None:
    """Check that the node listens on a port."""
    session.banner(f"Asking node {session.node} if there's an active listener on port {port} ...")
    if port not in (ports := [row["port"] for row in session.call("list_listeners")]):
        _fail(f"No listener for port {port} on node {session.node}. It has {', '.join(map(str, ports))}")
    show_message(session, f"A listener for port {port} is running on node {session.node}.", port=port)


@command(DIAGNOSTICS)
@click.argument("protocol")
def check_protocol_listener(session: Session, protocol: str) -> None:
    """Check that the node listens for a protocol, such as amqp, amqps, http or prometheus."""
    session.banner(f"Asking node {session.node} if there's an active listener for protocol {protocol} ...")
    name = _PROTOCOL_SPELLINGS.get(protocol.lower(), protocol.lower())
    if name not in (names := {row["protocol"] for row in session.call("list_listeners")}):
        _fail(f"No listener for protocol {name} on node {session.node}. It has {', '.join(sorted(names))}")
    show_message(session, f"A listener for protocol {name} is running on node {session.node}.", protocol=name)


@command(DIAGNOSTICS)
@click.option("-a", "--address", help="Connect to this address in place of each listener's own.")
def check_port_connectivity(session: Session, address: str | None) -> None:
    """Check that every listener takes a TCP connection."""
    session.banner(f"Testing TCP connections to all active listeners on node {session.node} ...")
    rows = session.call("list_listeners")
    if reasons := session.call("ping").get("suspensions"):
        _fail(f"The AMQP ports of node {session.node} are closed: {'; '.join(reasons)}")
    for row in rows:
        own = row["interface"].strip("[]")
        host = address or ("localhost" if own in ("::", "0.0.0.0") else own)
        try:
            socket.create_connection((host, row["port"]), session.timeout_s or CONNECT_TIMEOUT_S).close()
        except (OSError, UnicodeError) as error:
            _fail(f"Connection to port {row['port']} ({row['protocol']}) on {host} failed: {error}")
    ports = sorted(row["port"] for row in rows)
    text = f"Successfully connected to ports {', '.join(map(str, ports))} on node {session.node}"
    show_message(session, text, ports=ports, listeners=rows)


@command(DIAGNOSTICS)
def check_virtual_hosts(session: Session) -> None:
    """Check that every process that serves the vhosts runs, and that messages can be stored."""
    session.banner(f"Checking if all vhosts are running on node {session.node} ...")
    if faults := session.call("list_faults"):
        _fail("; ".join(faults))
    show_message(session, f"Node {session.node} reported all vhosts as running")


def _require_metadata(session: Session, with_data: bool) -> None:
    session.banner(f"Checking if metadata store on node {session.node} has finished initializing ...")
    if problem := session.call("check_metadata_store", with_data=with_data):
        _fail(problem)
    show_message(session, f"Metadata store on node {session.node} has completed its initialization")


@command(DIAGNOSTICS)
def check_if_metadata_store_is_initialized(session: Session) -> None:
    """Check that the node has loaded its definitions."""
    _require_metadata(session, False)


@command(DIAGNOSTICS)
def check_if_metadata_store_is_initialized_with_data(session: Session) -> None:
    """Check that the node has loaded its definitions, and that there is a vhost."""
    _require_metadata(session, True)


@command(DIAGNOSTICS, UPGRADE)
def has_reached_target_cluster_size(session: Session) -> None:
    """Check that as many nodes run as cluster_formation.target_cluster_size_hint says."""
    session.banner(f"Checking if target cluster size has been reached on node {session.node} ...")
    size = session.call("cluster_size")
    if size["online"] < size["target"]:
        _fail("Target cluster size has not been reached: {online} of {target} nodes run".format_map(size))
    show_message(session, f"Target cluster size has been reached on node {session.node}")
