"""Export and import."""

import logging

from broker.definitions import exporting, importing
from broker.definitions.documents import NotDefinitions, parse
from broker.node.application import Application
from broker.operations.protocol import Unparsable
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


@operation
async def export_definitions(app: Application, *, vhost: str | None = None) -> Row:
    async with app.registry.settled:
        catalog = app.registry.catalog
        return (
            exporting.export_all(catalog) if vhost is None else exporting.export_vhost(catalog.vhost(vhost))
        )


@operation
async def import_definitions(
    app: Application, *, documents: list[bytes], vhost: str | None = None
) -> list[str]:
    """All of them or none. Returns warnings."""
    try:
        parsed = list(map(parse, documents))
    except NotDefinitions as error:
        raise Unparsable(str(error)) from None
    warnings = await app.registry.change(
        lambda edit: importing.import_documents(edit, app.settings, parsed, vhost)
    )
    log.info("Imported definitions")
    for warning in warnings:
        log.warning("import of definitions: %s", warning)
    return warnings
