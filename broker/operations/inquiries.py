"""What the HTTP API asks of the definitions: who a user is, and details of one object."""

import hashlib
from typing import Literal

from broker.amqp.errors import AccessRefused
from broker.definitions import plain, queue_settings
from broker.definitions.records import Binding
from broker.node.application import Application
from broker.operations.table import Row, operation
from broker.operations.users import authenticate_user


@operation
async def identify_user(app: Application, *, name: str, password: str | None = None, stamp: str = "") -> Row:
    """By password, or by the `stamp` of an earlier answer, which holds until the password changes."""
    catalog = app.registry.catalog
    if password is not None:
        await authenticate_user(app, name=name, password=password)
    user = catalog.users.get(name)
    current = hashlib.sha256(user.password_hash).hexdigest() if user else ""
    if not user or (password is None and stamp != current):
        raise AccessRefused(f'user "{name}" is gone, or has another password')
    return {
        "name": name,
        "tags": user.tags,
        "stamp": current,
        "vhosts": [vhost.name for vhost in catalog.vhosts.values() if name in vhost.permissions],
        "loopback_only": name in app.settings.loopback_users,
    }


@operation
async def has_vhost(app: Application, *, name: str) -> bool:
    return name in app.registry.catalog.vhosts


@operation
async def has_object(app: Application, *, vhost: str, kind: Literal["queue", "exchange"], name: str) -> bool:
    found = app.registry.catalog.vhost(vhost)
    return name in (found.queues if kind == "queue" else found.exchanges)


@operation
async def explain_queue(app: Application, *, vhost: str, name: str) -> list[Row]:
    found = app.registry.catalog.vhost(vhost)
    queue = found.queue(name)
    policies = {"policy": found.policy_for(queue), "operator policy": found.policy_for(queue, operator=True)}
    return [
        {
            "name": key,
            "value": plain.text(value) if isinstance(value, str) else value,
            "source": source,
            "policy": policy.name if (policy := policies.get(source)) else None,
        }
        for key, (value, source) in sorted(queue_settings.explain(found, queue).items())
    ]


@operation
async def list_bindings_of(
    app: Application, *, vhost: str, end: Literal["source", "queue", "exchange"], name: str
) -> list[Row]:
    """Those from an exchange, or to a queue or an exchange. The default exchange's are among them."""
    found = app.registry.catalog.vhost(vhost)
    if name not in (found.queues if end == "queue" else found.exchanges):
        return []
    implied = [name] if end == "queue" else found.queues if (end, name) == ("source", "") else []
    made = found.bindings_from.get(name, ()) if end == "source" else found.bindings_to.get((end, name), ())
    bindings = [*(Binding(vhost, "", "queue", queue, queue.encode()) for queue in implied), *made]
    return list(map(plain.binding, bindings))


@operation
async def count_exchanges(app: Application) -> dict[str, int]:
    """By vhost."""
    return {name: len(vhost.exchanges) for name, vhost in app.registry.catalog.vhosts.items()}


@operation
async def list_queue_names(app: Application) -> dict[str, list[str]]:
    """By vhost."""
    return {name: list(vhost.queues) for name, vhost in app.registry.catalog.vhosts.items()}
