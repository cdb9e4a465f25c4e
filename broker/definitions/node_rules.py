"""What a node's configuration forbids, and what it gives each new vhost.

Only what is new is judged, so a limit that is lowered removes nothing and stops no start.
"""

from collections.abc import Iterator

from broker.amqp import tables
from broker.amqp.errors import AmqpError, InternalError, PreconditionFailed
from broker.config.settings import MIN_PASSWORD_LENGTH, PASSWORD_REGEXP, Settings
from broker.definitions import patterns
from broker.definitions.catalog import Catalog
from broker.definitions.exchange_types import EXCHANGE_TYPES
from broker.definitions.records import Exchange, Policy, Queue


def check_password(settings: Settings, password: str) -> None:
    validator = settings.credential_validator
    backend = validator.validation_backend
    if backend == MIN_PASSWORD_LENGTH and len(password.encode()) < validator.min_length:
        raise PreconditionFailed(f"minimum required password length is {validator.min_length}")
    if backend == PASSWORD_REGEXP and not patterns.matches(validator.regexp or "", password):
        raise PreconditionFailed("provided password does not match the validator regular expression")


def admit_vhost(settings: Settings, catalog: Catalog, name: str) -> None:
    if (limit := settings.vhost_max) is not None and len(catalog.vhosts) >= limit:
        raise PreconditionFailed(f"cannot create vhost '{name}': vhost limit of {limit} is reached")


def admit_queue(settings: Settings, catalog: Catalog, queue: Queue) -> None:
    """RabbitMQ closes the connection for a kind of queue that is turned off."""
    if queue.type in settings.disabled_queue_types:
        raise InternalError(f"Cannot declare {queue}: queue_types.{queue.type}.enabled is false")
    if not (queue.durable or queue.exclusive_to):
        require_permitted(settings, "transient_nonexcl_queues", InternalError)
    if "x-queue-master-locator" in tables.decode(queue.arguments):
        require_permitted(settings, "queue_master_locator", InternalError)
    limit = settings.cluster_queue_limit
    if limit is not None and sum(len(vhost.queues) for vhost in catalog.vhosts.values()) >= limit:
        raise PreconditionFailed(
            f"cannot declare queue '{queue.name}': queue limit in cluster ({limit}) is reached"
        )


def admit_exchange(settings: Settings, catalog: Catalog, exchange: Exchange, routing_type: str) -> None:
    if not EXCHANGE_TYPES[routing_type].is_enabled(settings):
        raise PreconditionFailed(f"{routing_type} exchange is disabled by configuration")
    limit = settings.cluster_exchange_limit
    if limit is not None and sum(len(vhost.exchanges) for vhost in catalog.vhosts.values()) >= limit:
        raise PreconditionFailed(f"cannot declare {exchange}: exchange limit of {limit} is reached")


def admit_policy(settings: Settings, catalog: Catalog, policy: Policy) -> None:
    """Also for one that replaces another."""
    known = catalog.vhost(policy.vhost).policies.get((policy.name, policy.operator))
    if "queue-master-locator" in policy.definition and policy != known:
        require_permitted(settings, "queue_master_locator")
    if not known:
        admit_parameter(settings, catalog, "operator_policy" if policy.operator else "policy")


def admit_parameter(settings: Settings, catalog: Catalog, component: str) -> None:
    limit = settings.parameter_limits.get(component)
    if limit is not None and sum(one == component for one in _components(catalog)) >= limit:
        raise PreconditionFailed(f"Validation failed: component {component} is limited to {limit}")


def _components(catalog: Catalog) -> Iterator[str]:
    """Of all that RabbitMQ keeps as parameters."""
    for vhost in catalog.vhosts.values():
        yield from (component for component, _ in vhost.parameters)
        yield from ("operator_policy" if operator else "policy" for _, operator in vhost.policies)
        yield from ["vhost-limits"] if vhost.record.limits else []


def require_permitted(settings: Settings, feature: str, error: type[AmqpError] = PreconditionFailed) -> None:
    if not settings.permits(feature):
        raise error(f"Feature `{feature}` is deprecated. deprecated_features.permit.{feature} is false")


def default_limits(settings: Settings, vhost: str) -> dict[str, int]:
    return next(
        (dict(one.limits) for one in settings.default_limits if patterns.matches(one.pattern, vhost)), {}
    )


def default_policies(settings: Settings, vhost: str) -> list[Policy]:
    return [
        Policy(vhost, one.name, one.queue_pattern, dict(one.definition), one.apply_to, operator=True)
        for one in settings.default_policies
        if patterns.matches(one.vhost_pattern, vhost)
    ]
