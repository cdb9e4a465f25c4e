"""Takes a command to a node on another host, through its link port."""

import tempfile
from pathlib import Path
from typing import Any

import trio

from broker.calls.operations import Perform
from broker.cluster import cookie
from broker.cluster.calls import dial
from broker.cluster.certificates import Credentials
from broker.cluster.membership.local_member import host_of
from broker.config.environment import Environment
from broker.ipc.control import PeerGone


def perform(environment: Environment, node: str, port: int, call: Perform, timeout_s: float | None) -> Any:
    """Raises an AmqpError, TimeoutError, or ConnectionError if the node is not there."""

    async def ask() -> Any:
        with trio.move_on_after(timeout_s or float("inf")):
            async with dial(host_of(node), port, credentials.client_context) as peer:
                if (found := (await peer.ask(Perform("describe_node")))["name"]) != node:
                    raise ConnectionError(f"the node on port {port} of that host is {found}")
                return await peer.ask(call)
        raise TimeoutError

    with tempfile.TemporaryDirectory() as directory:
        credentials = Credentials(cookie.read(environment), ["localhost"], Path(directory))
    try:
        return trio.run(ask)
    except PeerGone as error:
        raise ConnectionError(str(error)) from None
