"""What the node's process sees of its host: variables, the cookie, the network and OpenSSL."""

import base64
import hashlib
import socket
import ssl
from typing import TYPE_CHECKING, Final

import psutil
import trio

from broker.calls.operations import Failed
from broker.config import tls
from broker.config.environment import PREFIX
from broker.operations.table import Row, node_operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

# Any other variable may hold a secret: rabbitmq.conf can name one of any name, and Erlang's flags a cookie.
_PUBLIC_ENDINGS: Final = (
    *("_FILE", "_FILES", "_DIR", "_BASE", "_PORT", "_LOGS", "_IP_ADDRESS", "_NODENAME", "_USE_LONGNAME"),
    *("_ENABLED_PLUGINS", "_DEFAULT_USER", "_DEFAULT_VHOST"),
)


@node_operation
async def list_variables(node: "Supervisor") -> dict[str, str]:
    return {
        name: value if name.endswith(_PUBLIC_ENDINGS) else "(hidden)"
        for name, value in sorted(node.environment.variables.items())
        if name.startswith((PREFIX, "LEVERET_"))
    }


@node_operation
async def hash_cookie(node: "Supervisor") -> str:
    """As RabbitMQ does, so that two nodes' cookies can be compared."""
    from broker.cluster import cookie

    return base64.b64encode(
        hashlib.md5(cookie.read(node.environment), usedforsecurity=False).digest()
    ).decode()


@node_operation
async def list_network_interfaces(node: "Supervisor | None") -> dict[str, list[tuple[str, str]]]:
    states, interfaces = psutil.net_if_stats(), {}
    for name, addresses in psutil.net_if_addrs().items():
        pairs: list[tuple[str, str | None]] = [
            ("flags", states[name].flags.replace(",", ", ") if name in states else None)
        ]
        for one in addresses:
            if one.family == psutil.AF_LINK:
                pairs.append(("hwaddr", one.address))
            else:
                pairs += [("addr", one.address), ("netmask", one.netmask), ("broadaddr", one.broadcast)]
        interfaces[name] = [(key, value) for key, value in pairs if value]
    return interfaces


@node_operation
async def resolve_hostname(node: "Supervisor | None", *, name: str, ipv6: bool = False) -> list[str]:
    try:
        found = await trio.socket.getaddrinfo(name, None, socket.AF_INET6 if ipv6 else socket.AF_INET)
    except (OSError, ValueError) as error:
        raise Failed(f"cannot resolve '{name}': {error}") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


@node_operation
async def describe_openssl(node: "Supervisor", *, all_ciphers: bool = False) -> Row:
    """What a listener offers unless ssl_options narrows it, or with `all_ciphers` what it could."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if all_ciphers:
        context.set_ciphers("ALL:!aNULL:!eNULL:!PSK:!SRP")
    return {
        "versions": sorted(tls.VERSIONS, reverse=True),
        "ciphers": [one["name"] for one in context.get_ciphers()],
    }
