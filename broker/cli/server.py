"""leveret-server."""

import os

import click

from broker.config.environment import read_environment
from broker.config.errors import ConfigError
from broker.config.load import load_settings
from broker.node.errors import CrashLoop, StartError
from broker.node.supervisor import run_node


@click.command()
def main() -> None:
    """Run a Leveret node. RABBITMQ_* variables and rabbitmq.conf configure it."""
    try:
        environment = read_environment(os.environ)
        run_node(environment, load_settings(environment), click.echo)
    except (ConfigError, StartError, CrashLoop) as error:
        raise click.ClickException(str(error)) from None
