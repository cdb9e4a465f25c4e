import json
import shutil
from pathlib import Path

import pytest
from pika.exceptions import ProbableAuthenticationError

from broker.amqp.errors import PreconditionFailed
from broker.calls.operations import Unparsable
from tests.support.operations import perform
from tests.support.waiting import eventually

SAMPLES = Path(__file__).parent / "definitions"


def load(node, *documents, **options):
    return perform(
        node, "import_definitions", documents=[json.dumps(one).encode() for one in documents], **options
    )


def export(node):
    """Each section in an order of its own."""
    document = perform(node, "export_definitions")
    return {
        name: sorted(part, key=lambda row: json.dumps(row, sort_keys=True))
        if isinstance(part, list)
        else part
        for name, part in document.items()
    }


def without_its_stream():
    document = json.loads((SAMPLES / "export-4.1.json").read_text())
    document["queues"][2]["arguments"] = {"x-queue-type": "classic"}
    return document


def test_an_export_of_3_5_has_md5_hashes(shared_node):
    shared_node.ctl("import_definitions", SAMPLES / "export-3.5-md5.json")
    channel = shared_node.connect("elder", "elder-secret", "v35").channel()
    channel.basic_publish("amq.direct", "entry", b"in")
    assert channel.basic_get("ledger")[2] == b"in"


def test_an_export_with_mirroring_is_taken_whole(node):
    node.ctl("import_definitions", SAMPLES / "export-3.8-mirrored.json")
    channels = [
        node.connect(name, f"{name}-secret", "v38").channel() for name in ("warden", "relic", "carter")
    ]
    for _ in range(8):
        channels[2].basic_publish("carts", "cart.a", b"")
    assert eventually(lambda: channels[2].queue_declare("carts/full", passive=True).method.message_count == 5)
    assert "warden\t[monitoring, policymaker]" in node.ctl("list_users")
    assert node.connect()._impl.server_properties["cluster_name"] == "rabbit@0a1b2c3d4e5f"


def test_an_export_of_4_1_keeps_every_kind_of_definition(shared_node):
    assert load(shared_node, without_its_stream()) == []
    assert shared_node.connect("keeper", "keeper-secret", "v4").is_open
    assert shared_node.connect("müller", "pässwört", "v4").is_open
    with pytest.raises(ProbableAuthenticationError):
        shared_node.connect("certonly", "", "v4")
    queues = shared_node.ctl("-s", "list_queues", "-p", "v4", "name", "type", "policy", "operator_policy")
    assert queues.splitlines()[:2] == ["sacks\tquorum\tretry\tcap", "urgent\tclassic\t\tcap"]
    assert len([row for row in perform(shared_node, "list_bindings", vhost="v4") if row["source"]]) == 4
    assert perform(shared_node, "list_users", name="müller")[0]["limits"] == {"max-connections": 2}
    assert perform(shared_node, "list_vhosts", name="v4")[0]["limits"] == {"max-queues": 20}
    assert perform(shared_node, "list_topic_permissions", vhost="v4")[0]["write"] == r"^wheat\."


def test_a_handwritten_file_may_leave_keys_out(shared_node):
    assert (
        shared_node.run(
            "leveretctl", "import_definitions", stdin=(SAMPLES / "handwritten.json").read_text()
        ).returncode
        == 0
    )
    assert shared_node.connect("scribe", "scribe-secret", "/hand").is_open
    assert perform(shared_node, "list_users", name="scribe")[0]["tags"] == ["administrator", "management"]
    assert (
        shared_node.ctl("-s", "list_policies", "-p", "/hand")
        == '/hand\tidle\t\tall\t{"expires":3600000}\t0\n'
    )
    assert shared_node.ctl("-s", "list_queues", "-p", "/hand", "name", "policy") == "notes\tidle\n"


def test_a_file_from_windows_is_read(shared_node):
    shared_node.ctl("import_definitions", SAMPLES / "windows-bom.json")
    assert shared_node.connect("bom", "bom-secret", "vbom").is_open


def test_one_vhosts_export_goes_into_the_vhost_that_is_named(tenant):
    tenant.do("import_definitions", documents=[(SAMPLES / "one-vhost.json").read_bytes()])
    assert tenant.queue("crates")["policy"] == "ttl"
    assert [row["source"] for row in tenant.do("export_definitions")["bindings"]] == ["yard"]


def test_an_import_into_one_vhost_reaches_nothing_outside_it(tenant):
    rights = {"user": tenant.name, "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
    document = {
        "users": [{"name": "intruder"}],
        "permissions": [rights],
        "queues": [{"name": "q", "vhost": "/"}],
    }
    load(tenant.node, document, vhost=tenant.name)
    assert tenant.queue("q")["vhost"] == tenant.name
    assert "intruder" not in [row["name"] for row in perform(tenant.node, "list_users")]
    assert len(perform(tenant.node, "list_permissions", user=tenant.name)) == 1


def test_a_refused_file_names_its_fault_and_changes_nothing(node):
    before = export(node)
    for name, code, cause in (
        ("export-4.1.json", 69, "'history'"),
        ("bad-missing-vhost.json", 69, "not-declared"),
        ("one-vhost.json", 69, "`vhost`"),
        ("bad-syntax.json", 65, "(line 4)"),
    ):
        done = node.run("leveretctl", "import_definitions", SAMPLES / name)
        assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
        assert export(node) == before
    assert export(node.restart()) == before


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"queues": {"name": "q"}}, "must be a list"),
        ({"queues": ["q"]}, r"queues\[0\]"),
        ({"queues": [{"name": "q", "durable": "perhaps"}]}, "'q'.*durable"),
        ({"queues": [{"name": "q", "arguments": {"x-max-length": 10**30}}]}, "'q'"),
        ({"queues": [{"name": "q" * 300}]}, "255"),
        ({"exchanges": [{"name": "x", "type": "x-consistent-hash"}]}, "invalid exchange type"),
        (
            {"bindings": [{"source": "amq.direct", "destination": "q", "destination_type": "queue"}]},
            "no queue 'q'",
        ),
        (
            {"policies": [{"name": "p", "pattern": "", "definition": {"max-length": 1}, "priority": 10**30}]},
            "stored",
        ),
    ],
)
def test_a_bad_entry_is_located(tenant, document, cause):
    with pytest.raises(PreconditionFailed, match=cause):
        load(tenant.node, document, vhost=tenant.name)


@pytest.mark.parametrize("data", [b"", b"[]", b'{"a":' + b"[" * 100_000, "{}".encode("utf-16")], ids=range(4))
def test_what_is_no_json_object_is_unparsable(shared_node, data):
    with pytest.raises(Unparsable):
        perform(shared_node, "import_definitions", documents=[data])


def test_an_import_keeps_messages_and_warns_of_what_it_leaves(tenant):
    channel = tenant.channel()
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"")
    unknown, drift = load(tenant.node, {"queues": [{"name": "q"}], "shovels": []}, vhost=tenant.name)
    assert "inequivalent arg 'durable'" in drift
    assert "the section 'shovels' is not imported" in unknown
    assert tenant.queue("q")["messages"] == 1


def test_an_export_rebuilds_a_node_that_was_reset(node, tmp_path):
    load(node, without_its_stream())
    channel = node.channel()
    channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.fanout")
    channel.queue_declare("log", durable=True)
    channel.queue_bind("log", "amq.rabbitmq.log", "#")
    before = export(node)
    node.ctl("export_definitions", path := tmp_path / "export.json")
    assert path.stat().st_mode & 0o077 == 0
    for operation in ("stop_app", "reset", "start_app"):
        perform(node, operation)
    assert export(node)["queues"] == []
    node.ctl("import_definitions", path)
    assert export(node) == before
    assert export(node.restart(cleanly=False)) == before


def test_definitions_at_boot_replace_the_defaults_and_come_back_at_each_start(make_node):
    node = make_node(config=f"load_definitions = {SAMPLES / 'handwritten.json'}").start()
    assert (node.ctl("-s", "list_vhosts"), node.ctl("-s", "list_users").split()[0]) == ("/hand\n", "scribe")
    assert len(perform(node, "list_users")) == 1
    perform(node, "delete_queue", vhost="/hand", name="notes")
    node.restart().connect("scribe", "scribe-secret", "/hand").channel().queue_declare("notes", passive=True)


def test_a_directory_is_loaded_as_one_file(make_node, tmp_path):
    (directory := tmp_path / "definitions").mkdir()
    (directory / "a.json").write_text('{"queues": [{"name": "early", "vhost": "vbom"}]}')
    shutil.copy(SAMPLES / "windows-bom.json", directory)
    node = make_node(workers=1, config=f"load_definitions = {directory}").start()
    assert {row["name"] for row in perform(node, "list_queues")} == {"early", "pasted"}


@pytest.mark.parametrize(
    ("name", "cause"), [("bad-missing-vhost.json", "not-declared"), ("bad-syntax.json", "bad-syntax.json")]
)
def test_bad_definitions_stop_the_boot(make_node, name, cause):
    node = make_node(workers=1, config=f"load_definitions = {SAMPLES / name}").launch()
    assert node.process.wait() == 1
    [line] = node.output.splitlines()
    assert cause in line
