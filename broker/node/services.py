"""What runs beside the application and follows its plugins, such as the management process."""

from collections.abc import Callable
from typing import Protocol

from broker.calls.operations import Performer
from broker.config.settings import Settings
from broker.node.application import Application
from broker.node.management_host import ManagementHost


class Service(Protocol):
    async def follow(self, settings: Settings) -> None:
        """Starts or stops what `settings` call for, in the application's nursery. Raises StartError.

        It is called once the application listens, and again whenever the plugins change.
        """


# Each is made anew for every application.
SERVICES: list[Callable[[Application, Performer], Service]] = [ManagementHost]
