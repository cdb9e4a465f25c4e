"""Policies that the first release stored keep their effect. tests/upgrade does the same with real nodes."""

import random

import pytest
from msgspec.structs import replace

from broker import pcre
from broker.amqp import tables
from broker.cluster import placement
from broker.definitions import policies, policy_migration
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.queue_settings import effective_settings
from broker.definitions.records import Exchange, Permission, Policy, Queue, Vhost
from broker.routing.junction import alternate_exchange

NODES = placement.Nodes(dict(zip("abcde", "abcde", strict=True)), "abcde")
KEYS = [
    *({"max-length": 1}, {"max-length": 2}, {"message-ttl": 5}, {"overflow": "drop-head"}, {"max-age": "1D"}),
    *({"delivery-limit": 3}, {"queue-mode": "lazy"}, {"target-group-size": 5}, {"max-in-memory-length": 1}),
    *({"ha-mode": "all"}, {"ha-mode": "exactly", "ha-params": 2}, {"alternate-exchange": "x"}),
]
POLICY_NAMES = ["p", "p-", "p-all", "p !", "p-classic", "q", "r" * 255]


def migrate(catalog):
    edit = Edit(catalog, Placement(1))
    return policy_migration.migrate(edit), edit.changes


def effects(vhost):
    """The settings and replicas of each queue, and the alternate of each exchange."""
    found = [alternate_exchange(vhost, exchange) for exchange in vhost.exchanges.values()]
    for queue in vhost.queues.values():
        state = placement.settled(
            placement.lone_state(queue, "a"), queue, placement.policy_of(vhost, queue), NODES
        )
        found.append((effective_settings(vhost, queue), state.replicas, state.minimum))
    return found


def random_catalog(chance):
    overflow = tables.encode({"x-overflow": "reject-publish"})
    records = [Vhost("/"), Exchange("/", "a", "direct"), Exchange("/", "b", "direct")]
    for kind in ("classic", "quorum"):
        records += [Queue("/", f"{name}-{kind[0]}", type=kind) for name in "ab"]
        records.append(Queue("/", f"ab-{kind[0]}", type=kind, arguments=overflow))
    for name in chance.sample(POLICY_NAMES, chance.randint(1, 6)):
        keys = {
            key: value for some in chance.sample(KEYS, chance.randint(1, 3)) for key, value in some.items()
        }
        operator = chance.random() < 0.5 and keys.keys().isdisjoint(
            ["max-age", "queue-mode", "alternate-exchange"]
        )
        apply_to = chance.choice(["all", "all", "queues", "classic_queues", "quorum_queues"])
        priority = chance.choice([0, 0, 0, 1, 2**63 - 1])
        records.append(Policy("/", name, chance.choice(["", "^a", "b"]), keys, apply_to, priority, operator))
    return Catalog(records)


def test_any_policies_keep_their_effect_on_new_and_old_nodes_and_are_migrated_once():
    for seed in range(500):
        catalog = random_catalog(random.Random(seed))
        vhost = catalog.vhost("/")
        before = effects(vhost)
        notes, _ = migrate(catalog)
        assert notes and all(policy.typed for policy in vhost.policies.values())
        assert effects(vhost) == before, seed
        on_an_old_node = [
            replace(one, typed=False) if isinstance(one, Policy) else one for one in catalog.records()
        ]
        assert effects(Catalog(on_an_old_node).vhost("/")) == before, seed
        assert [problem for one in vhost.policies.values() for problem in policies.problems(vhost, one)] == []
        assert migrate(catalog) == ([], [])


def test_a_stand_in_covers_later_queues_and_is_not_made_twice():
    mixed = Policy("/", "p", "", {"ha-mode": "all", "delivery-limit": 5, "max-length": 9}, "queues")
    catalog = Catalog([Vhost("/"), mixed])
    for _ in range(2):
        migrate(catalog)
        vhost = catalog.vhost("/")
        chosen = [vhost.policy_for(Queue("/", "later", type=kind)) for kind in ("classic", "quorum")]
        assert [(one.name, one.definition) for one in chosen] == [
            ("p-classic", {"ha-mode": "all", "max-length": 9}),
            ("p-quorum", {"delivery-limit": 5, "max-length": 9}),
        ]
        assert len(vhost.policies) == 3
        Edit(catalog, Placement(1)).put(mixed)  # As an old node's load_definitions does.


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        (r"^\w+$", "café", "a-b"),
        ("^.{5}$", "abcde", "café"),
        ("^(?:orders){e}$", "payroll", None),
        ("(?<=a+)b", "aab", "b"),
        (r"^caf\u00e9", "café", "cafe"),
    ],
)
def test_a_pattern_that_pcre_reads_otherwise_keeps_its_queues_and_gains_none(pattern, matched, unmatched):
    queues = [Queue("/", name) for name in (matched, unmatched) if name]
    catalog = Catalog([Vhost("/"), Policy("/", "p", pattern, {"max-length": 1}), *queues])
    notes, _ = migrate(catalog)
    assert any("kept-by-upgrade-classic-1" in note for note in notes)
    assert [effective_settings(catalog.vhost("/"), one).max_length for one in queues] == [1, None][
        : len(queues)
    ]


def test_more_names_than_one_pattern_holds_are_all_kept():
    queues = [Queue("/", f"café_{number:020}") for number in range(3000)]
    catalog = Catalog([Vhost("/"), Policy("/", "p", r"^\w+$", {"max-length": 1}), *queues])
    migrate(catalog)
    assert {effective_settings(catalog.vhost("/"), queue).max_length for queue in queues} == {1}


def test_a_migration_that_is_run_again_looks_only_at_new_queues(monkeypatch):
    catalog = Catalog([Vhost("/"), Policy("/", "p", r"^\w+$", {"max-length": 1}), Queue("/", "café")])
    findings, asked, matches = {}, [], pcre.matches
    policy_migration.migrate(edit := Edit(catalog, Placement(1)), findings)
    edit.roll_back()
    edit.put(Queue("/", "thé"))
    monkeypatch.setattr(pcre, "matches", lambda pattern, name: asked.append(name) or matches(pattern, name))
    policy_migration.migrate(edit, findings)
    assert asked == ["thé"]
    assert catalog.vhost("/").policies["kept-by-upgrade-classic-1", False].pattern == "^(?:café|thé)$"


def test_a_pattern_that_is_no_pcre_is_named_at_every_start():
    catalog = Catalog([Vhost("/"), Permission("/", "ann", "(?V1)a", ".*", ".*")])
    for _ in range(2):
        [note], changes = migrate(catalog)
        assert ("user 'ann'" in note, "'(?V1)a'" in note, changes) == (True, True, [])
