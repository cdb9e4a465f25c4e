"""The rules for policies, operator policies and parameters."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Final

import msgspec

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.config.errors import suggestion
from broker.definitions import accounts, node_rules, patterns
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.queue_settings import OPTIONS, Check, one_of, within_bounds
from broker.definitions.records import GlobalParameter, Parameter, Policy

APPLY_TO: Final = ("all", "exchanges", "queues", "classic_queues", "quorum_queues", "streams")
VALUE_SIZE_MAX: Final = 2**20  # As JSON.
VALUE_DEPTH_MAX: Final = 64
# RabbitMQ keeps these two kinds of thing as parameters, and so they appear among them.
VHOST_LIMITS: Final = "vhost-limits"
OPERATOR_POLICY: Final = "operator_policy"
OPERATOR_POLICIES_FIXED: Final = "Broker settings disallow editing of operator policies."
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


_TEXT: Final = _of_type(str, "a string")
_INTEGER: Final = _of_type(int, "an integer")
_OTHER_KEYS: Final[dict[str, Check]] = {
    "alternate-exchange": OPTIONS["dead-letter-exchange"].check,
    "ha-mode": one_of("all", "exactly", "nodes"),
    "ha-params": _of_type(int | list[str], "a count or a list of nodes"),
    "ha-min-in-sync": _of_type(Annotated[int, msgspec.Meta(ge=1)], "a positive count"),
    "ha-sync-mode": one_of("manual", "automatic"),
    "ha-sync-batch-size": _INTEGER,
    "ha-promote-on-shutdown": one_of("always", "when-synced"),
    "ha-promote-on-failure": one_of("always", "when-synced"),
    "queue-master-locator": one_of("client-local", "min-masters", "random", "balanced"),
    "target-group-size": _INTEGER,
    "federation-upstream": _TEXT,
    "federation-upstream-set": _TEXT,
    "federation-upstream-pattern": _TEXT,
    "max-age": _TEXT,
    "initial-cluster-size": _INTEGER,
    "stream-max-segment-size-bytes": _INTEGER,
    "stream-filter-size-bytes": _INTEGER,
}
_OPERATOR_KEYS: Final = (
    *("expires", "message-ttl", "max-length", "max-length-bytes", "delivery-limit", "overflow"),
    *("max-in-memory-length", "max-in-memory-bytes", "queue-version", "target-group-size"),
    *("ha-mode", "ha-params", "ha-sync-mode", "ha-min-in-sync", "queue-master-locator"),
)


KEYS: Final = _OTHER_KEYS | {key: option.check for key, option in OPTIONS.items() if option.by_policy}


def _definition_problems(definition: dict[str, Any], operator: bool) -> Iterator[str]:
    known = _OPERATOR_KEYS if operator else KEYS
    if not definition:
        yield "its definition is empty"
    for key, value in itertools.islice(definition.items(), len(KEYS) + 1):
        if key not in known:
            kind = "an operator policy" if operator else "a policy"
            yield f"'{key}' is not recognised as {kind} setting{suggestion(key, known, 0.8)}"
        elif problem := KEYS[key](within_bounds(key, value)):
            yield f"{key}: {problem}"
    mode, count = definition.get("ha-mode"), definition.get("ha-params")
    if mode == "exactly" and not (isinstance(count, int) and count > 0):
        yield "ha-mode 'exactly' needs a positive count in ha-params"
    if mode == "nodes" and not (isinstance(count, list) and count):
        yield "ha-mode 'nodes' needs a list of nodes in ha-params"


def _check_value(what: str, value: Any) -> None:
    level = [value]
    for _ in range(VALUE_DEPTH_MAX):
        if not level:
            break
        nested = [one for one in level if isinstance(one, dict | list)]
        level = [item for one in nested for item in (one.values() if isinstance(one, dict) else one)]
    if level or len(msgspec.json.encode(value)) > VALUE_SIZE_MAX:
        raise PreconditionFailed(
            f"{what} is larger than {VALUE_SIZE_MAX} bytes or nested more than {VALUE_DEPTH_MAX} deep"
        )


def with_priority(policy: Policy, priority: float) -> Policy:
    """RabbitMQ takes any number."""
    if not -(2**63) <= priority < 2**64:
        raise PreconditionFailed(f"the priority of policy '{policy.name}' cannot be stored in 64 bits")
    whole = math.floor(priority)
    return msgspec.structs.replace(policy, priority=whole, fraction=float(priority - whole))


def problems(vhost: VhostCatalog, policy: Policy) -> Iterator[str]:
    """It raises PreconditionFailed for a name or definition that is too large to be quoted."""
    accounts.check_name("policy", policy.name)
    _check_value(f"policy '{policy.name}'", policy.definition)
    yield from patterns.problems(policy, vhost.policies.get((policy.name, policy.operator)))
    failed = f"Validation failed for policy '{policy.name}'"
    if policy.apply_to not in APPLY_TO:
        yield f"{failed}: apply-to is '{policy.apply_to}', and must be one of {', '.join(APPLY_TO)}"
    for problem in _definition_problems(policy.definition, policy.operator):
        yield f"{failed}: {problem}"


def set_policy(edit: Edit, policy: Policy) -> bool:
    """Returns whether it is new."""
    vhost = edit.catalog.vhost(policy.vhost)
    for problem in problems(vhost, policy):
        raise PreconditionFailed(problem)
    is_new = (policy.name, policy.operator) not in vhost.policies
    policy = msgspec.structs.replace(policy, typed=True)
    node_rules.admit_policy(edit.settings, edit.catalog, policy)
    if vhost.policies.get((policy.name, policy.operator)) != policy:  # Else every queue is looked at in vain.
        edit.put(policy)
    return is_new


def clear_policy(edit: Edit, vhost: str, name: str, operator: bool) -> None:
    if not (policy := edit.catalog.vhost(vhost).policies.get((name, operator))):
        raise NotFound(f"no {'operator policy' if operator else 'policy'} '{name}' in vhost '{vhost}'")
    edit.remove(policy)


_Pairs = dict[str, Any] | list[tuple[str, Any]]  # Erlang writes a mapping either way.


class _OperatorPolicy(msgspec.Struct):
    pattern: str
    definition: _Pairs
    apply_to: str = msgspec.field(default="all", name="apply-to")
    priority: int | float = 0


def parameters(
    vhost: VhostCatalog, shown: Callable[[Policy], Policy] = lambda policy: policy
) -> list[Parameter]:
    found = list(vhost.parameters.values())
    if vhost.record.limits:
        found.append(Parameter(vhost.name, VHOST_LIMITS, "limits", vhost.record.limits))
    for one in map(shown, vhost.policies.values()):
        if one.operator:
            value = _OperatorPolicy(one.pattern, one.definition, one.apply_to, one.full_priority)
            found.append(Parameter(vhost.name, OPERATOR_POLICY, one.name, msgspec.to_builtins(value)))
    return found


def _value_as(kind: Any, parameter: Parameter) -> Any:
    try:
        return msgspec.convert(parameter.value, kind)
    except msgspec.ValidationError as error:
        raise PreconditionFailed(
            f"Validation failed for {parameter.component} '{parameter.name}': {error}"
        ) from None


def operator_policy(parameter: Parameter) -> Policy:
    one = _value_as(_OperatorPolicy, parameter)
    policy = Policy(
        parameter.vhost, parameter.name, one.pattern, dict(one.definition), one.apply_to, operator=True
    )
    return with_priority(policy, one.priority)


def set_parameter(edit: Edit, parameter: Parameter) -> bool:
    """Returns whether it is new."""
    vhost, component, name = edit.catalog.vhost(parameter.vhost), parameter.component, parameter.name
    accounts.check_name("parameter", name)
    _check_value(f"parameter '{name}'", parameter.value)
    if component == OPERATOR_POLICY:
        return set_policy(edit, operator_policy(parameter))
    if component == VHOST_LIMITS:
        if is_new := not vhost.record.limits:
            node_rules.admit_parameter(edit.settings, edit.catalog, component)
        accounts.set_vhost_limits(edit, vhost.name, dict(_value_as(_Pairs, parameter)))
        return is_new
    if component not in IDLE_COMPONENTS:
        known = ", ".join((VHOST_LIMITS, OPERATOR_POLICY, *IDLE_COMPONENTS))
        raise PreconditionFailed(f"Validation failed: component '{component}' not found; there are {known}")
    if is_new := (component, name) not in vhost.parameters:
        node_rules.admit_parameter(edit.settings, edit.catalog, component)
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
