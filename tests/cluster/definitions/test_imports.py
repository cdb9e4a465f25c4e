"""Large imports and protected vhosts, through different nodes."""

import json

import pytest

from broker.amqp.errors import PreconditionFailed
from broker.definitions.import_plan import WHOLE_ENTRIES_MAX
from tests.cluster.queue_rows import perform


def test_an_import_in_steps_places_queues_by_its_policy_and_protects_its_vhost_everywhere(make_cluster):
    one, other = make_cluster(2, ram=1)
    names = [f"q{number}" for number in range(20)]
    ends = {"vhost": "v", "source": "amq.direct", "destination": "q0", "destination_type": "queue"}
    document = {
        "vhosts": [{"name": "v", "metadata": {"protected_from_deletion": True}}],
        "queues": [{"vhost": "v", "name": name} for name in names],
        "bindings": [ends | {"routing_key": str(number)} for number in range(WHOLE_ENTRIES_MAX)],
        "policies": [
            {"vhost": "v", "name": "p", "pattern": "", "definition": {"queue-leader-locator": "balanced"}}
        ],
    }
    assert perform(one, "import_definitions", documents=[json.dumps(document).encode()]) == []
    assert {row["node"] for row in perform(other, "list_queues", vhost="v")} == {one.name, other.name}
    assert len(perform(other, "export_definitions", vhost="v")["bindings"]) == WHOLE_ENTRIES_MAX

    with pytest.raises(PreconditionFailed, match="protected from deletion"):
        perform(other, "delete_vhost", name="v")
    perform(one, "put_vhost", name="v", protected_from_deletion=False)
    perform(other, "delete_vhost", name="v")
    [left] = perform(one, "list_vhosts")
    assert (left["name"], left["cluster_state"]) == ("/", {one.name: "running", other.name: "running"})
