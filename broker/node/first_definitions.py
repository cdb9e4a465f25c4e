"""What the configuration puts into the definitions at each start, before any client is served."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from broker.amqp.errors import AmqpError
from broker.config.settings import Settings
from broker.definitions import accounts, documents, importing
from broker.definitions.edit import Edit
from broker.definitions.registry import BaseRegistry
from broker.node.errors import StartError

log = logging.getLogger("leveret.node")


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

    def rule(edit: Edit) -> None:
        if registry.is_blank and not parsed:
            accounts.add_defaults(edit, settings)
        # Tracing is the whole cluster's, so only the first node to start resets it.
        for vhost in list(edit.catalog.vhosts.values()) if is_first else ():
            if vhost.record.tracing != (vhost.name in settings.trace_vhosts):
                edit.put(msgspec.structs.replace(vhost.record, tracing=not vhost.record.tracing))
        if settings.cluster_name and (renamed := edit.catalog.global_parameters.get("cluster_name")):
            edit.remove(renamed)
        warnings[:] = importing.import_documents(edit, settings, parsed)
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
        log.info("Loaded the definitions in %s", source)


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
