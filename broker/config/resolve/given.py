"""What the files and variables gave, parsed."""

from typing import Any, TypeVar, cast

from msgspec.structs import replace

from broker.config.choices import Choices
from broker.config.environment import AMQP_PORT, Environment
from broker.config.errors import Origin
from broker.config.settings import MANAGEMENT_PORT, PROMETHEUS_PORT, Plugins
from broker.config.table import TABLE

T = TypeVar("T")
HTTP_PORTS = {"management": MANAGEMENT_PORT, "prometheus": PROMETHEUS_PORT}


def with_field(section: T, path: str, value: Any) -> T:
    """A copy of a struct or dictionary with one value, at any depth, changed."""
    holder: Any = section
    name, _, rest = path.partition(".")
    changed = with_field(getattr(holder, name), rest, value) if rest else value
    return cast(
        T, holder | {name: changed} if isinstance(holder, dict) else replace(holder, **{name: changed})
    )


class Given:
    """`values` and `origins` are by the field of each row that was set."""

    def __init__(self, choices: Choices, plugins: Plugins, environment: Environment) -> None:
        self.notice = choices.notice
        self.plugins = plugins
        self.environment = environment
        self.values: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}
        for setting in TABLE:
            if (choice := choices.by_setting.get(setting)) is None:
                continue
            section = setting.field.lstrip("~").partition(".")[0]
            section = section.removesuffix("_directory")
            if section in (*HTTP_PORTS, "trust_store") and not self.runs(section):
                self.notice(f"{choice.key} has no effect: rabbitmq_{section} is not enabled", choice.origin)
                continue
            self.values[setting.field] = choice.value(setting)
            self.origins[setting.field] = choice.origin

    def runs(self, plugin: str) -> bool:
        return f"rabbitmq_{plugin}" in self.plugins.running

    def under(self, prefix: str) -> dict[str, Any]:
        start = prefix + "."
        return {
            field.removeprefix(start): value
            for field, value in self.values.items()
            if field.startswith(start)
        }

    def shifted(self, port: int) -> int:
        """Port 0 asks the kernel for a free port, and so do the ports that follow from it."""
        node_port = self.environment.node_port
        return node_port and port + node_port - AMQP_PORT
