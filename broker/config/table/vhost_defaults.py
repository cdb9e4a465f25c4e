"""The types of what each new vhost is given: users, limits and operator policies."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from msgspec.structs import asdict

from broker.config.compound_kinds import PERMISSIONS, ListOf, pairs
from broker.config.conf_file import Entry
from broker.config.kinds import Choice, Duration, Integer, Kind, Name, Pattern, Secret, Size, located
from broker.config.limits import BYTES_MAX
from broker.config.settings import DefaultLimits, DefaultPolicy, DefaultUser, Permissions
from broker.config.terms import Atom, Binary, Term

T = TypeVar("T", DefaultUser, DefaultLimits, DefaultPolicy)
_COUNT = Integer(1, BYTES_MAX)
_TEN_YEARS_MS = 315_360_000_000


class _Groups(Kind, Generic[T]):
    """`prefix.<name>.field = value` lines, as one item for each name. RabbitMQ sorts them by name."""

    PREFIX: ClassVar[str]
    FIELDS: ClassVar[dict[str, Kind]]
    SPELLINGS: ClassVar[dict[str, str]] = {}  # Where rabbitmq.conf has more words for a field.

    @classmethod
    def keys(cls) -> str:
        return " ".join(f"{cls.PREFIX}.<name>.{cls.SPELLINGS.get(field, field)}" for field in cls.FIELDS)

    def from_entries(self, entries: Sequence[Entry]) -> tuple[T, ...]:
        groups: dict[str, dict[str, Any]] = {}
        for entry in entries:
            name, *words = entry.words[self.PREFIX.count(".") + 1 :]
            field = words[-1]
            groups.setdefault(name, {})[field] = located(entry, self.FIELDS[field].parse)
        return tuple(self._item(Name().parse(name), groups[name]) for name in sorted(groups))

    def from_term(self, term: Term) -> tuple[T, ...]:
        items = []
        for name, fields in pairs(term):
            given = dict(pairs(fields))
            if not given.keys() <= self.FIELDS.keys():
                raise ValueError(f"each has only {', '.join(self.FIELDS)}")
            items.append(self._item(name, {key: self.FIELDS[key].from_term(given[key]) for key in given}))
        return tuple(items)

    def to_term(self, value: Sequence[T]) -> Term:
        def fields(item: T) -> Term:
            values, kinds = self._values(item), self.FIELDS.items()
            return [
                (Atom(key), kind.to_term(values[key])) for key, kind in kinds if values.get(key) is not None
            ]

        return [(Binary(item.name), fields(item)) for item in value]

    def _item(self, name: str, fields: dict[str, Any]) -> T:
        raise NotImplementedError

    def _values(self, item: T) -> dict[str, Any]:
        raise NotImplementedError


def _respelled(values: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {key.replace(old, new): value for key, value in values.items()}


class _Tags(ListOf):
    def parse(self, text: str) -> tuple[str, ...]:
        return tuple(self._item.parse(tag.strip()) for tag in text.split(",") if tag.strip())


class Users(_Groups[DefaultUser]):
    PREFIX = "default_users"
    FIELDS: ClassVar[dict[str, Kind]] = {
        "password": Secret(),
        "tags": _Tags(Name(Atom)),
        "vhost_pattern": Pattern(),
        **dict.fromkeys(PERMISSIONS, Pattern()),
    }

    def _item(self, name: str, fields: dict[str, Any]) -> DefaultUser:
        patterns = {key: fields.pop(key) for key in PERMISSIONS if key in fields}
        return DefaultUser(name, permissions=Permissions(**patterns), **fields)

    def _values(self, item: DefaultUser) -> dict[str, Any]:
        return asdict(item) | asdict(item.permissions)


class Limits(_Groups[DefaultLimits]):
    PREFIX = "default_limits.vhosts"
    FIELDS: ClassVar[dict[str, Kind]] = {
        "pattern": Pattern(),
        "max_connections": _COUNT,
        "max_queues": _COUNT,
    }

    def _item(self, name: str, fields: dict[str, Any]) -> DefaultLimits:
        return DefaultLimits(name, fields.pop("pattern", ".*"), _respelled(fields, "_", "-"))

    def _values(self, item: DefaultLimits) -> dict[str, Any]:
        return asdict(item) | _respelled(item.limits, "-", "_")


class _MirrorParameters(Kind):
    """A count, or node names."""

    def parse(self, text: str) -> Any:
        return _COUNT.parse(text) if text.isdigit() else list(_Tags(Name()).parse(text))

    def from_term(self, term: Term) -> Any:
        return list(map(Name().from_term, term)) if isinstance(term, list) else super().from_term(term)


_OF_CLASSIC_QUEUES: dict[str, Kind] = {
    "ha_mode": Choice("all", "exactly", "nodes"),
    "ha_params": _MirrorParameters(),
    "ha_sync_mode": Choice("manual", "automatic"),
    "queue_version": Integer(1, 2),
}


class Policies(_Groups[DefaultPolicy]):
    PREFIX = "default_policies.operator"
    FIELDS: ClassVar[dict[str, Kind]] = {
        "vhost_pattern": Pattern(),
        "queue_pattern": Pattern(),
        "apply_to": Choice("all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"),
        "expires": Duration(1, _TEN_YEARS_MS),
        "message_ttl": Duration(0, _TEN_YEARS_MS),
        **dict.fromkeys(("max_length", "max_in_memory_length", "delivery_limit"), _COUNT),
        **dict.fromkeys(("max_length_bytes", "max_in_memory_bytes"), Size(1, binary=True)),
        **_OF_CLASSIC_QUEUES,
    }
    SPELLINGS: ClassVar[dict[str, str]] = {field: f"classic_queues.{field}" for field in _OF_CLASSIC_QUEUES}

    def _item(self, name: str, fields: dict[str, Any]) -> DefaultPolicy:
        scope = {
            key: fields.pop(key) for key in ("vhost_pattern", "queue_pattern", "apply_to") if key in fields
        }
        mode, parameters = fields.get("ha_mode"), fields.get("ha_params")
        if not isinstance(parameters, {"exactly": int, "nodes": list}.get(mode or "", object)):
            raise ValueError(
                f"ha_mode = {mode} needs {'a count' if mode == 'exactly' else 'nodes'} in ha_params"
            )
        return DefaultPolicy(name, definition=_respelled(fields, "_", "-"), **scope)

    def _values(self, item: DefaultPolicy) -> dict[str, Any]:
        return asdict(item) | _respelled(item.definition, "-", "_")
