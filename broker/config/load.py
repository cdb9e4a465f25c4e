"""Builds a node's settings."""

import msgspec

from broker.config.environment import Environment
from broker.config.settings import Listener, Management, Settings


class Loaded(msgspec.Struct, frozen=True):
    settings: Settings
    notices: tuple[str, ...] = ()  # One line each, for the log.
    files: tuple[str, ...] = ()  # The configuration files that were read, in order.


def load_settings(environment: Environment) -> Loaded:
    listener = Listener(environment.node_ip_address, environment.node_port)
    settings = Settings(tcp_listeners=(listener,), management=Management(listeners=()))
    return Loaded(settings, ("configuration files are not read yet",))
