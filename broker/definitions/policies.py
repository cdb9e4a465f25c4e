"""The rules for policies, operator policies and parameters."""

from typing import Annotated, Any, Final

import msgspec

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.config.errors import suggestion
from broker.definitions import accounts, patterns
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.queue_settings import OPTIONS, Check
from broker.definitions.records import GlobalParameter, Parameter, Policy

APPLY_TO: Final = ("all", "exchanges", "queues", "classic_queues", "quorum_queues", "streams")
VALUE_SIZE_MAX: Final = 2**20  # As JSON.
VALUE_DEPTH_MAX: Final = 64
# RabbitMQ keeps these two kinds of thing as parameters, and so they appear among them.
VHOST_LIMITS: Final = "vhost-limits"
OPERATOR_POLICY: Final = "operator_policy"
# Kept, so that an export loses nothing, though their plugins are not here.
IDLE_COMPONENTS: Final = ("federation", "federation-upstream", "federation-upstream-set", "shovel")


def _of_type(kind: Any, expected: str) -> Check:
    def check(value: Any) -> str | None:
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError:
            return f"expected {expected}, got {value!r}"
        return None

    return check


def _one_of(*words: str) -> Check:
    return lambda value: None if value in words else f"expected one of {', '.join(words)}, got {value!r}"


_TEXT: Final = _of_type(str, "a string")
_INTEGER: Final = _of_type(int, "an integer")
_OTHER_KEYS: Final[dict[str, Check]] = {
    "alternate-exchange": OPTIONS["dead-letter-exchange"].check,
    "ha-mode": _one_of("all", "exactly", "nodes"),
    "ha-params": _of_type(int | list[str], "a count or a list of nodes"),
    "ha-min-in-sync": _of_type(Annotated[int, msgspec.Meta(ge=1)], "a positive count"),
    "ha-sync-mode": _one_of("manual", "automatic"),
    "ha-sync-batch-size": _INTEGER,
    "ha-promote-on-shutdown": _one_of("always", "when-synced"),
    "ha-promote-on-failure": _one_of("always", "when-synced"),
    "queue-master-locator": _one_of("client-local", "min-masters", "random", "balanced"),
    "target-group-size": _INTEGER,
    "federation-upstream": _TEXT,
    "federation-upstream-set": _TEXT,
    "max-age": _TEXT,
    "initial-cluster-size": _INTEGER,
    "stream-max-segment-size-bytes": _INTEGER,
    "stream-filter-size-bytes": _INTEGER,
}
_OPERATOR_KEYS: Final = (
    *("expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit", "overflow"),
    *("max-in-memory-length", "max-in-memory-bytes", "queue-version", "target-group-size"),
    *("ha-mode", "ha-params", "ha-sync-mode", "ha-min-in-sync"),
)


def _definition_problem(definition: dict[str, Any], operator: bool) -> str | None:
    checks = _OTHER_KEYS | {key: option.check for key, option in OPTIONS.items() if option.by_policy}
    known = _OPERATOR_KEYS if operator else tuple(checks)
    if not definition:
        return "its definition is empty"
    for key, value in definition.items():
        if key not in known:
            kind = "an operator policy" if operator else "a policy"
            return f"'{key}' is not recognised as {kind} setting{suggestion(key, known, 0.8)}"
        if problem := checks[key](value):
            return f"{key}: {problem}"
    mode, count = definition.get("ha-mode"), definition.get("ha-params")
    if mode == "exactly" and not (isinstance(count, int) and count > 0):
        return "ha-mode 'exactly' needs a positive count in ha-params"
    if mode == "nodes" and not (isinstance(count, list) and count):
        return "ha-mode 'nodes' needs a list of nodes in ha-params"
    return None


def _check_value(what: str, value: Any) -> None:
    level = [value]
    for _ in range(VALUE_DEPTH_MAX):
        nested = [one for one in level if isinstance(one, dict | list)]
        level = [item for one in nested for item in (one.values() if isinstance(one, dict) else one)]
    if level or len(msgspec.json.encode(value)) > VALUE_SIZE_MAX:
        raise PreconditionFailed(
            f"{what} is larger than {VALUE_SIZE_MAX} bytes or nested more than {VALUE_DEPTH_MAX} deep"
        )


def set_policy(edit: Edit, policy: Policy) -> bool:
    """Returns whether it is new."""
    vhost = edit.catalog.vhost(policy.vhost)
    accounts.check_name("policy", policy.name)
    _check_value(f"policy '{policy.name}'", policy.definition)
    patterns.check(policy.pattern)
    problem = _definition_problem(policy.definition, policy.operator)
    if policy.apply_to not in APPLY_TO:
        problem = f"apply-to is '{policy.apply_to}', and must be one of {', '.join(APPLY_TO)}"
    if problem:
        raise PreconditionFailed(f"Validation failed for policy '{policy.name}': {problem}")
    is_new = (policy.name, policy.operator) not in vhost.policies
    edit.put(policy)
    return is_new


def clear_policy(edit: Edit, vhost: str, name: str, operator: bool) -> None:
    if not (policy := edit.catalog.vhost(vhost).policies.get((name, operator))):
        raise NotFound(f"no {'operator policy' if operator else 'policy'} '{name}' in vhost '{vhost}'")
    edit.remove(policy)


class _OperatorPolicy(msgspec.Struct):
    pattern: str
    definition: dict[str, Any] | list[tuple[str, Any]]
    apply_to: str = msgspec.field(default="all", name="apply-to")
    priority: int = 0


def parameters(vhost: VhostCatalog) -> list[Parameter]:
    found = list(vhost.parameters.values())
    if vhost.record.limits:
        found.append(Parameter(vhost.name, VHOST_LIMITS, "limits", vhost.record.limits))
    for one in vhost.policies.values():
        if one.operator:
            value = _OperatorPolicy(one.pattern, one.definition, one.apply_to, one.priority)
            found.append(Parameter(vhost.name, OPERATOR_POLICY, one.name, msgspec.to_builtins(value)))
    return found


def set_parameter(edit: Edit, parameter: Parameter) -> bool:
    """Returns whether it is new."""
    vhost, component, name = edit.catalog.vhost(parameter.vhost), parameter.component, parameter.name
    accounts.check_name("parameter", name)
    _check_value(f"parameter '{name}'", parameter.value)
    try:
        if component == OPERATOR_POLICY:
            one = msgspec.convert(parameter.value, _OperatorPolicy)
            policy = Policy(
                vhost.name, name, one.pattern, dict(one.definition), one.apply_to, one.priority, True
            )
            return set_policy(edit, policy)
        if component == VHOST_LIMITS:
            is_new = not vhost.record.limits
            accounts.set_vhost_limits(edit, vhost.name, msgspec.convert(parameter.value, dict[str, Any]))
            return is_new
    except msgspec.ValidationError as error:
        raise PreconditionFailed(f"Validation failed for {component} '{name}': {error}") from None
    if component not in IDLE_COMPONENTS:
        known = ", ".join((VHOST_LIMITS, OPERATOR_POLICY, *IDLE_COMPONENTS))
        raise PreconditionFailed(f"Validation failed: component '{component}' not found; there are {known}")
    is_new = (component, name) not in vhost.parameters
    edit.put(parameter)
    return is_new


def idle_warning(parameter: Parameter) -> str | None:
    if parameter.component not in IDLE_COMPONENTS:
        return None
    return (
        f"{parameter.component} '{parameter.name}' in vhost '{parameter.vhost}' is kept, "
        "but moves no messages: Leveret does not have its plugin"
    )


def clear_parameter(edit: Edit, vhost_name: str, component: str, name: str) -> None:
    vhost = edit.catalog.vhost(vhost_name)
    if component == OPERATOR_POLICY:
        clear_policy(edit, vhost_name, name, operator=True)
    elif component == VHOST_LIMITS and vhost.record.limits:
        accounts.set_vhost_limits(edit, vhost_name, {})
    elif parameter := vhost.parameters.get((component, name)):
        edit.remove(parameter)
    else:
        raise NotFound(f"no {component} parameter '{name}' in vhost '{vhost_name}'")


def set_global_parameter(edit: Edit, name: str, value: Any) -> bool:
    """Returns whether it is new."""
    accounts.check_name("global parameter", name)
    _check_value(f"global parameter '{name}'", value)
    if name == "cluster_name":
        if not isinstance(value, str):
            raise PreconditionFailed("the cluster name must be a string")
        accounts.check_name("cluster", value)
    is_new = name not in edit.catalog.global_parameters
    edit.put(GlobalParameter(name, value))
    return is_new
