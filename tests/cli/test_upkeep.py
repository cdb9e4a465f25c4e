"""The commands that change how a running node serves."""

import json

import pytest

from tests.support.operations import perform
from tests.support.waiting import eventually


def is_refusing(node):
    try:
        node.wire()
    except ConnectionRefusedError:
        return True
    return False


def test_suspended_listeners_keep_their_connections(node):
    channel = node.channel()
    channel.queue_declare("q", durable=True)
    node.ctl("suspend_listeners")
    node.ctl("suspend_listeners")
    assert is_refusing(node)
    channel.basic_publish("", "q", b"still served")
    assert channel.basic_get("q")[2] == b"still served"
    assert node.run("leveret-diagnostics", "check_port_connectivity").returncode == 69
    assert not perform(node, "status")["is_under_maintenance"]
    node.ctl("resume_listeners")
    assert not is_refusing(node)
    assert node.run("leveret-diagnostics", "check_port_connectivity").returncode == 0


def test_only_revive_ends_a_drain_and_it_ends_a_suspension_too(node):
    client = node.wire()
    perform(node, "suspend_listeners")
    perform(node, "drain")
    assert client.expect("Connection.Close").reply_code == 320
    assert "marked for maintenance" in node.ctl("cluster_status")
    assert "revive" in node.run("leveretctl", "resume_listeners").stderr
    assert is_refusing(node)
    perform(node, "suspend_listeners")
    assert node.run("leveret-upgrade", "revive").returncode == 0
    assert not is_refusing(node)


def test_disk_monitoring_can_be_turned_off_and_on(make_node):
    node = make_node(workers=1, config="disk_free_limit.absolute = 1000000GB").start()
    node.ctl("deactivate_free_disk_space_monitoring")
    assert perform(node, "list_alarms") == []
    node.channel().basic_publish("", "nowhere", b"confirmed")
    node.ctl("activate_free_disk_space_monitoring")
    assert [row["resource"] for row in perform(node, "list_alarms")] == ["disk"]


def test_mirroring_is_found_in_policies_and_removed(make_node):
    node = make_node(workers=1).start()
    for name, more in (("only", {}), ("both", {"max-length": 5})):
        definition = {"ha-mode": "exactly", "ha-params": 2, **more}
        perform(node, "set_policy", vhost="/", name=name, pattern="^a", definition=definition, priority=3)
    check = ("leveret-queues", "check_if_cluster_has_classic_queue_mirroring_policy")
    assert node.run(*check).returncode == 69
    assert node.ctl("-s", "list_policies_with_classic_queue_mirroring").count("\n") == 2
    node.ctl("remove_classic_queue_mirroring_from_policies")
    assert node.ctl("-s", "list_policies") == '/\tboth\t^a\tall\t{"max-length":5}\t3\n'
    assert node.run(*check).returncode == 0


def test_resetting_statistics_leaves_clients_alone(make_node):
    node = make_node(workers=1, plugins="rabbitmq_management", config="management.tcp.ip = 127.0.0.1").start()
    channel, old = node.channel(), eventually(lambda: node.children().get("management"))
    node.ctl("reset_stats_db")
    eventually(
        lambda: node.children().get("management", old) != old and perform(node, "list_findings") is not None
    )
    assert channel.queue_declare("q", durable=True).method.queue == "q"


def test_a_dry_run_changes_nothing(tenant):
    file = tenant.node.directory / "enabled_plugins"
    before = file.read_text()
    tenant.node.ctl("-q", "--dry-run", "delete_user", tenant.name)
    assert tenant.node.run("leveret-plugins", "enable", "--all", "--offline", "--dry-run").returncode == 0
    assert (tenant.connect().is_open, file.read_text()) == (True, before)


def test_another_plugins_file_can_be_named(shared_node, tmp_path):
    arguments = ("--offline", "--enabled-plugins-file", tmp_path / "plugins")
    assert shared_node.run("leveret-plugins", "set", "rabbitmq_prometheus", *arguments).returncode == 0
    assert (tmp_path / "plugins").read_text() == "[rabbitmq_prometheus].\n"
    assert str(tmp_path / "plugins") in shared_node.run("leveret-plugins", "directories", *arguments).stdout


@pytest.mark.parametrize(
    "command", [["export_definitions", "-"], ["await_startup"], ["delete_user", "nobody"]]
)
def test_json_output_is_one_document(shared_node, command):
    assert isinstance(json.loads(shared_node.ctl(*command, "--formatter", "json")), dict)
