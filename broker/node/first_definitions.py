"""What the configuration puts into the definitions at each start, before any client is served."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec

from broker.amqp.errors import AmqpError
from broker.config.settings import GUEST, Settings
from broker.definitions import accounts, documents, importing, node_rules, policy_migration
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit
from broker.definitions.passwords import is_password_of
from broker.definitions.records import GlobalParameter
from broker.definitions.registry import BaseRegistry
from broker.process.errors import StartError

log = logging.getLogger("leveret.node")


async def establish(
    registry: BaseRegistry,
    settings: Settings,
    change: Callable[[Callable[[Edit], None]], Awaitable[None]] | None = None,
    *,
    is_first: bool = True,
) -> None:
    """Raises StartError, and has then changed nothing. A cluster's member brings its own way to `change`."""
    registry.use_settings(settings)
    source = settings.load_definitions
    parsed = _read(Path(source)) if source else []
    marker = Path(settings.initialized_marker) if settings.initialized_marker else None
    if marker and registry.is_blank and marker.exists():
        raise StartError(
            "this node has run before, and now has no definitions; prevent_startup_if_node_was_reset "
            f"forbids a blank start. Restore its data, join it to its cluster, or remove {marker}"
        )
    _check_passwords(settings, of_default_user=registry.is_blank and not parsed)
    notes: list[tuple[int, str]] = []  # For the log, once the change is made.
    findings: policy_migration.Findings = {}  # Kept, so that the rule is quick when it is run again.

    def rule(edit: Edit) -> None:
        notes[:] = [(logging.WARNING, note) for note in policy_migration.migrate(edit, findings)]
        if registry.is_blank and not parsed:
            accounts.add_defaults(edit, settings)
        # Tracing is the whole cluster's, so only the first node to start resets it.
        for vhost in list(edit.catalog.vhosts.values()) if is_first else ():
            if vhost.record.tracing != (vhost.name in settings.trace_vhosts):
                edit.put(msgspec.structs.replace(vhost.record, tracing=not vhost.record.tracing))
        if settings.cluster_name and (renamed := edit.catalog.global_parameters.get("cluster_name")):
            edit.remove(renamed)
        if parsed:
            notes.extend(_import(edit, settings, parsed))
        tags = GlobalParameter("cluster_tags", settings.cluster_tags)
        if settings.cluster_tags and edit.catalog.global_parameters.get(tags.name) != tags:
            edit.put(tags)
        if settings.default_vhost in edit.catalog.vhosts:
            accounts.add_log_exchange(edit, settings.default_vhost)

    try:
        await (change or registry.change)(rule)
    except AmqpError as error:
        what = f"load the definitions in {source}" if parsed else "set up the definitions"
        raise StartError(f"cannot {what}: {error.reason}") from None
    for level, note in notes:
        log.log(level, "%s", note)
    if marker:
        _mark(marker)
    for warning in login_warnings(registry.catalog, settings):
        log.warning("%s", warning)


def _import(edit: Edit, settings: Settings, parsed: list[documents.Document]) -> list[tuple[int, str]]:
    source, mark = settings.load_definitions, None
    last = edit.catalog.global_parameters.get(documents.DIGEST_PARAMETER)
    if settings.skip_unchanged_definitions:
        mark = GlobalParameter(
            documents.DIGEST_PARAMETER, documents.digest(parsed, settings.definitions_hashing_algorithm)
        )
        if mark == last:
            return [(logging.INFO, f"Skipped the definitions in {source}, which are unchanged")]
    warnings = importing.import_documents(edit, settings, parsed)
    if mark:
        edit.put(mark)
    elif last:
        edit.remove(last)
    return [
        *((logging.WARNING, f"{source}: {one}") for one in warnings),
        (logging.INFO, f"Loaded the definitions in {source}"),
    ]


def _check_passwords(settings: Settings, *, of_default_user: bool) -> None:
    """Now, since one of `default_users` would otherwise fail the making of a vhost."""
    passwords = {user.name: user.password for user in settings.default_users}
    if of_default_user:
        passwords[settings.default_user] = settings.default_pass
    for name, password in passwords.items():
        try:
            if password:
                node_rules.check_password(settings, password)
        except AmqpError as error:
            raise StartError(
                f"credential_validator refuses the password of the default user '{name}': {error.reason}"
            ) from None


def login_warnings(catalog: Catalog, settings: Settings) -> Iterator[str]:
    name = settings.default_user
    user = catalog.users.get(name)
    if not catalog.users:
        yield (
            "The node has no users, so nobody can log in. With load_definitions no default user is made: "
            "put users in the definitions, or run 'leveretctl add_user'"
            if settings.load_definitions
            else "The node has no users, so nobody can log in; run 'leveretctl add_user'"
        )
    elif user and not (user.password_hash or settings.default_pass or "EXTERNAL" in settings.auth_mechanisms):
        yield (
            f"User '{name}' has no password, and cannot log in. Set default_pass, RABBITMQ_DEFAULT_PASS or "
            "RABBITMQ_DEFAULT_PASS_FILE before the first start, or run 'leveretctl change_password' now"
        )
    elif name != GUEST and name not in settings.loopback_users and is_password_of(user, GUEST.encode()):
        yield (
            f"User '{name}' has the password 'guest', and may log in from other hosts; "
            "run 'leveretctl change_password'"
        )


def _mark(marker: Path) -> None:
    try:
        marker.touch()
    except OSError as error:
        log.warning("cannot write %s: %s", marker, error.strerror)


def _read(source: Path) -> list[documents.Document]:
    parsed = []
    for path in sorted(source.glob("[!.]*.json")) if source.is_dir() else [source]:
        try:
            with path.open("rb") as file:
                parsed.append(
                    documents.read(file.read(documents.SIZE_MAX + 1), path.name if source.is_dir() else "")
                )
        except OSError as error:
            raise StartError(f"cannot read {path}: {error.strerror}") from None
        except documents.NotDefinitions as error:
            raise StartError(f"cannot load {path}: {error}") from None
    # Falling back on the defaults would open a node to guest because a volume was not mounted.
    if not parsed:
        raise StartError(f"the directory of definitions, {source}, holds no *.json file")
    return parsed
