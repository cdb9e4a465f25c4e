import json
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pika.exceptions import ConnectionClosedByBroker

from broker.cli import framework
from broker.cli.commands import listings
from broker.config.terms import Atom, parse_file
from tests.support.operations import perform
from tests.support.waiting import eventually


def test_the_commands_import_nothing_slow():
    program = "import sys, broker.cli.framework as f; f.commands_of(f.CTL); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "broker.cli.commands.checks" in modules
    assert not modules & {
        "trio",
        "ssl",
        "psutil",
        "regex",
        "cffi",
        "tabulate",
        "pamqp",
        "broker.config.table",
    }


@pytest.mark.parametrize("tool", framework.TOOLS)
def test_every_command_has_help(tool):
    for command in framework.commands_of(tool).values():
        assert command.help.split()[0] in CliRunner().invoke(command, ["--help"]).output


def test_help_and_misspellings_lead_to_the_command(shared_node):
    assert "--apply-to" in shared_node.ctl("help", "set_policy")
    listed = " ".join(shared_node.ctl("--help").split())
    assert "purge_queue Remove a queue's messages, except those that await an acknowledgement. " in listed
    assert "did you mean 'list_queues'" in shared_node.run("leveretctl", "list_queus").stderr
    assert "did you mean 'messages'" in shared_node.run("leveretctl", "list_queues", "mesages").stderr


def test_options_go_anywhere_and_a_value_may_look_like_a_command(shared_node):
    shared_node.ctl("add_vhost", "stop")
    shared_node.ctl("-p", "stop", "--priority", "3", "set_policy", "status", "--", "-x", '{"max-length":1}')
    assert shared_node.ctl("--vhost=stop", "list_policies", "-sn", shared_node.name).split("\t")[1:3] == [
        "status",
        "-x",
    ]


@pytest.mark.parametrize("line", ["two words\n", "two words\r\n", "two words"])
def test_a_password_may_come_on_standard_input(tenant, line):
    assert tenant.node.run("leveretctl", "change_password", tenant.name, stdin=line).returncode == 0
    assert tenant.node.connect(tenant.name, "two words", tenant.name).is_open


@pytest.mark.parametrize("algorithm", ["sha256", "sha512"])
def test_a_hash_made_with_no_node_logs_in(shared_node, algorithm):
    hashed = shared_node.ctl(
        "-s", "-n", "absent", "hash_password", "pässwört", "--hashing-algorithm", algorithm
    )
    shared_node.ctl("add_user", algorithm, hashed.strip(), "--pre-hashed-password")
    assert perform(shared_node, "authenticate_user", name=algorithm, password="pässwört")["name"] == algorithm


def test_an_argument_that_is_not_text_is_refused(shared_node):
    done = shared_node.run("leveretctl", "add_vhost", "caf\udce9")
    assert (done.returncode, done.stderr) == (65, "Error: an argument is not UTF-8 text\n")


def test_status_has_what_ansible_reads(shared_node):
    assert "\nRabbitMQ version: 4.2.5\n" in shared_node.ctl("status")
    status = json.loads(shared_node.ctl("status", "--formatter", "json"))
    assert (status["pid"], status["rabbitmq_version"]) == (shared_node.process.pid, "4.2.5")
    assert {"uptime", "alarms", "is_under_maintenance", "totals", "memory", "disk_free"} < status.keys()
    assert shared_node.port in [listener["port"] for listener in status["listeners"]]
    cluster = json.loads(shared_node.ctl("cluster_status", "--formatter", "json"))
    assert cluster["running_nodes"] == cluster["disk_nodes"] == [shared_node.name]


@pytest.mark.parametrize("formatter", ["table", "json"])
def test_every_column_can_be_listed(tenant, formatter):
    channel = tenant.channel()
    channel.queue_declare("q", exclusive=True, arguments={"nested": {"list": [1, b"\xff", None]}})
    channel.basic_consume("q", lambda *_: None, exclusive=True, consumer_tag="sole")
    for kind in ("queue", "exchange", "binding", "connection", "channel", "consumer"):
        columns = " ".join(getattr(listings, f"{kind.upper()}_COLUMNS")).split()
        output = tenant.node.ctl("-q", "-p", tenant.name, f"list_{kind}s", *columns, "--formatter", formatter)
        if formatter == "json":
            assert list(json.loads(output)[0]) == columns
        else:
            assert {line.count("\t") + 1 for line in output.splitlines()} == {len(columns)}
        assert ("sole" in output) == (kind in ("queue", "consumer"))


def test_a_connection_is_closed_by_its_pid(tenant):
    closing, staying = tenant.connect(), tenant.connect()
    port = closing._impl._transport._sock.getsockname()[1]
    rows = dict(
        line.split("\t")
        for line in tenant.node.ctl("-s", "list_connections", "peer_port", "pid").splitlines()
    )
    tenant.node.ctl("close_connection", rows[str(port)], "enough")
    with pytest.raises(ConnectionClosedByBroker, match="enough"):
        eventually(lambda: closing.process_data_events(0.01))
    assert staying.channel().is_open
    assert "Closed 1 connections" in tenant.node.ctl("close_all_user_connections", tenant.name, "bye")


def plugins(node, *arguments):
    done = node.run("leveret-plugins", *arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_plugins_are_edited_with_no_node(make_node):
    node = make_node(plugins="rabbitmq_shovel")
    file = node.directory / "enabled_plugins"
    assert node.run("leveret-plugins", "enable", "--online", "rabbitmq_management").returncode == 69
    assert "does not have it" in plugins(node, "enable", "--offline", "rabbitmq_management").stderr
    assert file.read_text() == "[rabbitmq_management,rabbitmq_shovel].\n"
    assert plugins(node, "-q", "list", "-E", "-m").stdout == "rabbitmq_management\n"
    assert "[e ] rabbitmq_web_dispatch" in plugins(node, "list", "-e").stdout
    plugins(node, "disable", "rabbitmq_web_dispatch", "rabbitmq_shovel")
    assert file.read_text() == "[].\n"
    plugins(node, "set", "rabbitmq_prometheus")
    plugins(node, "is_enabled", "--offline", "rabbitmq_prometheus", "rabbitmq_management_agent")


def test_management_starts_and_stops_at_once(make_node):
    node = make_node(workers=1, config="management.tcp.ip = 127.0.0.1").start()
    address = ("127.0.0.1", node.port + 10_000)
    plugins(node, "enable", "rabbitmq_management")
    socket.create_connection(address).close()
    assert "[E*] rabbitmq_management " in plugins(node, "list").stdout
    assert node.run("leveret-diagnostics", "check_protocol_listener", "http").returncode == 0
    plugins(node, "disable", "rabbitmq_management")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_the_erlang_formatter_prints_terms_that_read_back(tenant):
    name = 'tab\t"\x1bé'
    tenant.do("declare_queue", name=name, arguments={"arguments": [1]})
    printed = tenant.node.ctl(
        "-q", "-p", tenant.name, "list_queues", "name,type,arguments", "--formatter", "erlang"
    )
    (row,) = map(dict, parse_file(printed + ".", "output"))
    assert (row["name"], type(row["type"])) == (name, Atom)
    assert ("arguments", "array", [("long", 1)]) in row["arguments"]
