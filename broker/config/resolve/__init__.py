"""Turns the chosen values into `Settings`, and applies the rules that involve more than one of them."""

import os

from msgspec.structs import replace

from broker.config.choices import Choices
from broker.config.environment import Environment
from broker.config.errors import suggestion
from broker.config.plugins import AVAILABLE
from broker.config.resolve import access, cluster, listeners, log
from broker.config.resolve.given import Given, with_field
from broker.config.settings import FRAME_SIZE_MAX, DefaultPolicy, Plugins, Settings


def resolve(choices: Choices, plugins: Plugins, environment: Environment) -> Settings:
    given = Given(choices, plugins, environment)
    _warn_of_missing_plugins(given)
    settings = Settings(tcp_listeners=(listeners.default_listener(given),), plugins=given.plugins)
    for field, value in given.values.items():
        if not field.startswith("~"):
            settings = with_field(settings, field, value)
    settings = replace(settings, trust_store_directory=listeners.trust_store_directory(given, settings))
    if settings.ssl_listeners:
        directory = settings.trust_store_directory
        listeners.check_tls(
            given, settings.ssl_options, "ssl_options", "ssl_options", "ssl_listeners", directory
        )
    access.check_definitions(given, settings)
    access.warn_of_open_guest(given, settings)
    access.check_validator(given, settings.credential_validator)
    derived = {
        "default_pass": access.default_pass(given, settings),
        "default_policies": _default_policies(given, settings),
        "quorum_cluster_size": cluster.quorum_cluster_size(given, settings),
        "initialized_marker": access.initialized_marker(given),
        "num_acceptors": max(settings.num_acceptors, given.values.get("~num_acceptors.ssl", 1)),
        "frame_max": _frame_max(given, settings),
        "auth_mechanisms": access.mechanisms(given, settings),
        "log.file": log.log_file(given, settings),
        "log.syslog": log.syslog_output(given, settings.log.syslog),
        **{
            f"log.{category}_file.path": os.path.normpath(os.path.join(log.log_dir(given), file.path or ""))
            for category, file in settings.log.category_files.items()
        },
        "management.listeners": listeners.http_listeners(given, "management", settings),
        "prometheus.listeners": listeners.http_listeners(given, "prometheus", settings),
        "cluster": cluster.section(given, settings),
        **cluster.partition_handling(given, settings),
        **given.values.get("~interceptors", {}),
    }
    if given.environment.get("LOGS") == "-stderr":
        derived["log.console_stream"] = "stderr"
    for field, value in derived.items():
        settings = with_field(settings, field, value)
    return settings


def _warn_of_missing_plugins(given: Given) -> None:
    for name in sorted(given.plugins.enabled - AVAILABLE.keys()):
        nearest = suggestion(name, AVAILABLE, cutoff=0.92)
        given.notice(f"plugin {name} is enabled, but Leveret does not have it{nearest}")


def _default_policies(given: Given, settings: Settings) -> tuple[DefaultPolicy, ...]:
    for policy in settings.default_policies:
        if not policy.definition:
            given.notice(f"the default policy {policy.name} sets nothing", given.origins["default_policies"])
    return tuple(policy for policy in settings.default_policies if policy.definition)


def _frame_max(given: Given, settings: Settings) -> int:
    """A client that took up a larger offer would be closed at its first full frame."""
    if settings.frame_max > FRAME_SIZE_MAX:
        given.notice(f"frame_max: Leveret offers at most {FRAME_SIZE_MAX}", given.origins["frame_max"])
    return min(settings.frame_max, FRAME_SIZE_MAX)
