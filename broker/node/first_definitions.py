"""What the configuration puts into the definitions at each start, before any client is served."""

import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Final

import msgspec

from broker.amqp.errors import AmqpError
from broker.config.settings import GUEST, Settings
from broker.definitions import accounts, documents, importing
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit
from broker.definitions.passwords import is_password_of
from broker.definitions.records import GlobalParameter
from broker.definitions.registry import BaseRegistry
from broker.node.errors import StartError

log = logging.getLogger("leveret.node")

_DIGEST: Final = "imported_definition_hash"


async def establish(
    registry: BaseRegistry,
    settings: Settings,
    change: Callable[[Callable[[Edit], None]], Awaitable[None]] | None = None,
    *,
    is_first: bool = True,
) -> None:
    """Raises StartError, and has then changed nothing. A cluster's member brings its own way to `change`."""
    source = settings.load_definitions
    parsed = _read(Path(source)) if source else []
    warnings: list[str] = []
    digest = _digest(parsed, settings) if parsed and settings.skip_unchanged_definitions else None
    is_skipped = False
    marker = Path(settings.initialized_marker) if settings.initialized_marker else None
    if marker and registry.is_blank and marker.exists():
        raise StartError(
            "this node has run before, and now has no definitions; prevent_startup_if_node_was_reset "
            f"forbids a blank start. Restore its data, join it to its cluster, or remove {marker}"
        )

    def rule(edit: Edit) -> None:
        nonlocal is_skipped
        if registry.is_blank and not parsed:
            accounts.add_defaults(edit, settings)
        # Tracing is the whole cluster's, so only the first node to start resets it.
        for vhost in list(edit.catalog.vhosts.values()) if is_first else ():
            if vhost.record.tracing != (vhost.name in settings.trace_vhosts):
                edit.put(msgspec.structs.replace(vhost.record, tracing=not vhost.record.tracing))
        if settings.cluster_name and (renamed := edit.catalog.global_parameters.get("cluster_name")):
            edit.remove(renamed)
        last = edit.catalog.global_parameters.get(_DIGEST)
        is_skipped = bool(digest and last and last.value == digest)
        warnings[:] = importing.import_documents(edit, settings, [] if is_skipped else parsed)
        if parsed and not digest and (stale := edit.catalog.global_parameters.get(_DIGEST)):
            edit.remove(stale)
        for name, value in ((_DIGEST, digest), ("cluster_tags", settings.cluster_tags)):
            if value and edit.catalog.global_parameters.get(name) != GlobalParameter(name, value):
                edit.put(GlobalParameter(name, value))
        if settings.default_vhost in edit.catalog.vhosts:
            accounts.add_log_exchange(edit, settings.default_vhost)

    try:
        await (change or registry.change)(rule)
    except AmqpError as error:
        what = f"load the definitions in {source}" if parsed else "set up the definitions"
        raise StartError(f"cannot {what}: {error.reason}") from None
    for warning in warnings:
        log.warning("%s: %s", source, warning)
    if parsed:
        log.info("%s the definitions in %s", "Skipped, as unchanged," if is_skipped else "Loaded", source)
    if marker:
        _mark(marker)
    for warning in login_warnings(registry.catalog, settings):
        log.warning("%s", warning)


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


def _digest(parsed: list[dict[str, Any]], settings: Settings) -> str:
    algorithm = (
        "sha1" if settings.definitions_hashing_algorithm == "sha" else settings.definitions_hashing_algorithm
    )
    return hashlib.new(algorithm, json.dumps(parsed).encode()).hexdigest()


def _mark(marker: Path) -> None:
    try:
        marker.touch()
    except OSError as error:
        log.warning("cannot write %s: %s", marker, error.strerror)


def _read(source: Path) -> list[dict[str, Any]]:
    parsed = []
    for path in sorted(source.glob("[!.]*.json")) if source.is_dir() else [source]:
        try:
            with path.open("rb") as file:
                parsed.append(documents.parse(file.read(documents.SIZE_MAX + 1)))
        except OSError as error:
            raise StartError(f"cannot read {path}: {error.strerror}") from None
        except documents.NotDefinitions as error:
            raise StartError(f"cannot load {path}: {error}") from None
    # Falling back on the defaults would open a node to guest because a volume was not mounted.
    if not parsed:
        raise StartError(f"the directory of definitions, {source}, holds no *.json file")
    return parsed
