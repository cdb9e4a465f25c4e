"""Export and import. The supervisor also serves every client's declares, so large ones go in slices."""

import functools
import logging

from broker.amqp.errors import AmqpError
from broker.calls.operations import Unparsable
from broker.definitions import exporting, importing
from broker.definitions.catalog import Catalog
from broker.definitions.documents import DIGEST_PARAMETER, Document, NotDefinitions, digest, read
from broker.definitions.edit import Edit, Placement
from broker.definitions.import_plan import WHOLE_ENTRIES_MAX, Plan
from broker.definitions.records import Change, GlobalParameter
from broker.node.application import Application
from broker.operations.policies import get_cluster_name
from broker.operations.slicing import map_in_slices
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


@operation
async def export_definitions(app: Application, *, vhost: str | None = None) -> Row:
    cluster_name, catalog = await get_cluster_name(app), app.registry.catalog
    async with app.registry.settled:
        if vhost is None:
            head, sections = exporting.export_all(catalog, cluster_name)
        else:
            head, sections = exporting.export_vhost(catalog.vhost(vhost))
    for name, rows in sections.items():
        await map_in_slices(head.setdefault(name, []).append, rows)
    return head


@operation
async def import_definitions(
    app: Application,
    *,
    documents: list[bytes],
    names: list[str] | None = None,
    vhost: str | None = None,
    dry_run: bool = False,
    skip_if_unchanged: bool = False,
    operator_policies_fixed: bool = False,
) -> list[str]:
    """Returns warnings. A refusal has a line for each problem, in which `names` stand for the documents."""
    plan = Plan(_parsed(documents, names or []), vhost, operator_policies_fixed=operator_policies_fixed)
    algorithm = app.settings.definitions_hashing_algorithm
    mark = GlobalParameter(DIGEST_PARAMETER, digest(plan.documents, algorithm)) if skip_if_unchanged else None
    if mark and app.registry.catalog.global_parameters.get(mark.name) == mark:
        return ["the definitions are skipped, since they are those of the last import"]
    await map_in_slices(lambda _: None, plan.read())
    if plan.weight <= WHOLE_ENTRIES_MAX:
        warnings = await app.registry.change(functools.partial(_import_whole, app, plan, dry_run))
    else:
        warnings = await _try_on_a_copy(app, plan)
        if not dry_run:
            await _import_in_steps(app, plan)
    if mark and not dry_run:
        await app.registry.change(lambda edit: edit.put(mark))
    if not dry_run:
        log.info("Imported definitions")
        for warning in warnings:
            log.warning("import of definitions: %s", warning)
    return warnings


def _parsed(documents: list[bytes], names: list[str]) -> list[Document]:
    parsed, problems = [], []
    for number, data in enumerate(documents):
        name = names[number] if number < len(names) else ""
        try:
            parsed.append(read(data, name))
        except NotDefinitions as error:
            problems.append(f"{name}: {error}" if name else str(error))
    if problems:
        raise Unparsable("\n".join(problems))
    return parsed


def _import_whole(app: Application, plan: Plan, dry_run: bool, edit: Edit) -> list[str]:
    warnings = importing.merge(edit, app.settings, plan, plan.items)
    if dry_run:
        edit.roll_back()
    return warnings


async def _try_on_a_copy(app: Application, plan: Plan) -> list[str]:
    async with app.registry.settled:
        records = list(app.registry.catalog.records())
    copy = Catalog()
    await map_in_slices(lambda record: copy.apply(Change(record)), records)
    importer = importing.Importer(Edit(copy, Placement(1), app.settings), app.settings, plan)
    await map_in_slices(importer.take, plan.items)
    return importer.finish()


async def _import_in_steps(app: Application, plan: Plan) -> None:
    done = 0
    for items in plan.steps({vhost.name for vhost in app.registry.catalog.vhosts.values() if vhost.queues}):
        try:
            await app.registry.change(
                functools.partial(importing.merge, settings=app.settings, plan=plan, items=items)
            )
        except AmqpError as error:
            if not done:
                raise
            state = f"{done} of {len(plan.items)} entries are imported; import again for the rest"
            log.error("An import of definitions stopped: %s", state)
            raise type(error)(f"{error.reason}\n{state}") from None
        done += len(items)
