"""Listening sockets. They are bound early, so that a port in use is reported before recovery."""

import errno
import socket
import struct
from typing import NamedTuple

from broker.config.settings import TcpOptions
from broker.process.errors import StartError


class Listening(NamedTuple):
    protocol: str  # As RabbitMQ names them: amqp, amqp/ssl, http, https, http/prometheus.
    socket: socket.socket

    @property
    def address(self) -> tuple[str, int]:
        host, port = self.socket.getsockname()[:2]
        return host, port

    def __str__(self) -> str:
        host, port = self.address
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def listen(self, backlog: int) -> None:
        try:
            self.socket.listen(backlog)
        except OSError as error:
            raise _refusal(self.protocol, *self.address, error) from error


def bind(protocol: str, host: str, port: int, options: TcpOptions) -> Listening:
    """An empty host is every interface. Accepted sockets inherit the options."""
    try:
        both = not host and socket.has_dualstack_ipv6()
        found = socket.getaddrinfo(host or ("::" if both else "0.0.0.0"), port, type=socket.SOCK_STREAM)
        family, kind, number, _, address = found[0]
        listener = socket.socket(family, kind, number)
        try:
            _set_options(listener, options)
            if family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not both and host != "::")
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise _refusal(protocol, host, port, error) from error
    return Listening(protocol, listener)


def _set_options(listener: socket.socket, options: TcpOptions) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, options.nodelay)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, options.keepalive)
    for option, size in ((socket.SO_SNDBUF, options.sndbuf), (socket.SO_RCVBUF, options.recbuf)):
        if size:
            listener.setsockopt(socket.SOL_SOCKET, option, size)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, options.dontroute)
    if options.send_timeout:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, options.send_timeout)
    if options.tos is not None:
        listener.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, options.tos)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, options.tos)
    if options.priority is not None:  # After the type of service, which sets it too.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, options.priority)
    if options.linger is not None:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", True, options.linger))


def _refusal(protocol: str, host: str, port: int, error: OSError) -> StartError:
    hint = (
        "; another node on this host needs its own RABBITMQ_NODE_PORT"
        if error.errno == errno.EADDRINUSE
        else ""
    )
    return StartError(
        f"cannot listen for {protocol} on {host or 'all interfaces'}, port {port}: {error.strerror}{hint}"
    )
