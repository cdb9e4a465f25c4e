"""Users, passwords and logins."""

import os

from broker.config.errors import ConfigError
from broker.config.resolve.given import Given
from broker.config.settings import GUEST, MIN_PASSWORD_LENGTH, PASSWORD_REGEXP, CredentialValidator, Settings


def check_definitions(given: Given, settings: Settings) -> None:
    path = settings.load_definitions
    if path is not None and not os.access(path, os.R_OK):
        cause = "cannot be read" if os.path.exists(path) else "does not exist"
        raise ConfigError(f"the definitions to load, {path}, {cause}", given.origins["load_definitions"])


def warn_of_open_guest(given: Given, settings: Settings) -> None:
    is_well_known = settings.default_user == settings.default_pass == GUEST and not settings.load_definitions
    if is_well_known and GUEST not in settings.loopback_users:
        given.notice(
            "guest may log in from other hosts; set default_pass before the first start, or change it",
            given.origins["loopback_users"],
        )


def default_pass(given: Given, settings: Settings) -> str:
    """Only guest is kept to loopback by default, so no other user may get a password that all know."""
    return settings.default_pass if settings.default_user == GUEST or "default_pass" in given.values else ""


def check_validator(given: Given, validator: CredentialValidator) -> None:
    prefix, backend = "credential_validator.", validator.validation_backend
    if backend == PASSWORD_REGEXP and validator.regexp is None:
        raise ConfigError(f"{backend} needs {prefix}regexp", given.origins[prefix + "validation_backend"])
    for name, needed in (("min_length", MIN_PASSWORD_LENGTH), ("regexp", PASSWORD_REGEXP)):
        if backend != needed and (origin := given.origins.get(prefix + name)):
            given.notice(
                f"{prefix}{name} has no effect without {prefix}validation_backend = {needed}", origin
            )


def mechanisms(given: Given, settings: Settings) -> tuple[str, ...]:
    offered, origin = settings.auth_mechanisms, given.origins.get("auth_mechanisms")
    if settings.anonymous_login_user == "none":
        offered = tuple(name for name in offered if name != "ANONYMOUS")
    elif not origin and "anonymous_login_user" in given.values:
        offered = (*offered, "ANONYMOUS")
    if not offered:
        raise ConfigError("auth_mechanisms: list PLAIN, AMQPLAIN or EXTERNAL, or nobody can log in", origin)
    return offered


def initialized_marker(given: Given) -> str | None:
    is_wanted = given.values.get("~prevent_startup_if_node_was_reset")
    return os.path.join(given.environment.data_dir, "node_initialized.marker") if is_wanted else None
