"""The node's variables, cookie and network."""

import os
from typing import Any

import click

from broker.cli.framework import DIAGNOSTICS, command
from broker.cli.output import show_message, show_value
from broker.cli.session import Session

_offline_option = click.option("--offline", is_flag=True, help="Ask this host, and no node.")


def _ask(session: Session, offline: bool, operation: str, **arguments: Any) -> Any:
    if not offline:
        return session.call(operation, **arguments)
    import trio

    from broker.operations.diagnostics import host

    return trio.run(lambda: getattr(host, operation)(None, **arguments))


@command(DIAGNOSTICS)
def os_env(session: Session) -> None:
    """List the node's RABBITMQ_* variables. A value that could be a secret is hidden."""
    session.banner(f"Listing RabbitMQ-specific environment variables defined on node {session.node}...")
    variables = session.call("list_variables")
    lines = [f"{name}={value}" for name, value in variables.items()]
    show_value(session, {"result": "ok", "node": session.node, "variables": variables}, *lines)


@command(DIAGNOSTICS)
def erlang_cookie_hash(session: Session) -> None:
    """Show a hash of the node's cookie. The nodes of a cluster must show the same."""
    session.banner(f"Asking node {session.node} its Erlang cookie hash...")
    hashed = session.call("hash_cookie")
    show_message(session, hashed, even_if_silent=True, value=hashed)


@command(DIAGNOSTICS)
def erlang_cookie_sources(session: Session) -> None:
    """Show where this command would take the cookie from. It needs no node."""
    session.banner("Listing Erlang cookie sources used by CLI tools...")
    path = session.environment.cookie_file
    sources = {
        "cookie_file_path": path,
        "cookie_file_exists": os.path.exists(path),
        "cookie_file_is_readable": os.access(path, os.R_OK),
        "switch_cookie_set": bool(session.erlang_cookie),
        "os_env_cookie_set": bool(Session().environment.get("ERLANG_COOKIE")),
    }
    labels = (
        "Cookie file path:",
        "Cookie file exists?",
        "Cookie file is readable?",
        "--erlang-cookie value set?",
        "RABBITMQ_ERLANG_COOKIE value set?",
    )
    words: dict[object, str] = {True: "true", False: "false"}
    lines = [
        f"{label} {words.get(value, value)}" for label, value in zip(labels, sources.values(), strict=True)
    ]
    show_value(session, sources, *lines)


@command(DIAGNOSTICS)
@_offline_option
def list_network_interfaces(session: Session, offline: bool) -> None:
    """List the network interfaces of the node's host."""
    session.banner(f"Listing the network interfaces of {'this host' if offline else session.node} ...")
    interfaces = _ask(session, offline, "list_network_interfaces")
    lines = [
        line
        for name, pairs in interfaces.items()
        for line in (f"Interface {name}", "", *(f"{key}: {value}" for key, value in pairs), "")
    ]
    # Of several addresses, JSON has the first.
    by_name = {name: dict(reversed(pairs)) for name, pairs in interfaces.items()}
    show_value(session, {"result": "ok", "node": session.node, "interfaces": by_name}, *lines)


@command(DIAGNOSTICS)
@click.argument("hostname")
@click.option(
    "-a",
    "--address-family",
    type=click.Choice(["IPv4", "IPv6"], False),
    default="IPv4",
    help="Default: IPv4.",
)
@_offline_option
def resolve_hostname(session: Session, hostname: str, address_family: str, offline: bool) -> None:
    """Show the addresses that the node finds for a host name."""
    who = "this host" if offline else f"node {session.node}"
    session.banner(f"Asking {who} to resolve hostname {hostname} to {address_family} addresses...")
    addresses = _ask(session, offline, "resolve_hostname", name=hostname, ipv6=address_family == "IPv6")
    answer = {"hostname": hostname, "address_family": address_family, "addresses": addresses}
    show_value(session, {"result": "ok", "node": session.node, **answer}, *addresses)
