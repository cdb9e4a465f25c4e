"""Where the log goes."""

import os

from msgspec.structs import replace

from broker.config import tls
from broker.config.environment import PREFIX
from broker.config.errors import ConfigError
from broker.config.resolve.given import Given, with_field
from broker.config.settings import Settings, Syslog
from broker.config.tls_files import OptionError

_OF_THE_LOG_FILE = ("log.file", "log.rotation", "~log.dir")


def log_file(given: Given, settings: Settings) -> str | None:
    """As `LogSettings.file` has it. The environment beats the files."""
    environment, log = given.environment, settings.log
    if environment.log_file is None or environment.get("LOGS"):
        return ""
    # As in RabbitMQ, asking only for the console turns the file off.
    fields = (field for field, origin in given.origins.items() if origin.source != PREFIX + "LOG")
    wants_file = any(field.startswith(_OF_THE_LOG_FILE) for field in fields)
    if log.file is None or (log.console and not wants_file):
        return None
    path = os.path.normpath(os.path.join(log_dir(given), log.file or os.path.basename(environment.log_file)))
    return "" if path == environment.log_file else path


def log_dir(given: Given) -> str:
    configured = None if given.environment.get("LOG_BASE") else given.values.get("~log.dir")
    return configured or given.environment.log_base


def syslog_output(given: Given, syslog: Syslog) -> Syslog:
    for field, value in given.values.get("~log.syslog.classic_protocol", {}).items():
        syslog = with_field(syslog, field, value)
    if not syslog.enabled or syslog.transport != "tls":
        return syslog
    try:
        tls.client_context(syslog.ssl_options, "log.syslog.ssl_options")
    except OptionError as error:
        origin = given.origins.get(f"log.syslog.ssl_options.{error.option}")
        raise ConfigError(str(error), origin or given.origins["log.syslog.enabled"]) from error
    return replace(syslog, protocol="rfc5424")
