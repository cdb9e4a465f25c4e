"""Nodes started on the sample files, as a client and the commands see them."""

import json
import re
import shutil
import socket
from pathlib import Path

import httpx
import pika
import pytest

from broker.config.settings import Settings
from broker.node.machine import total_memory
from tests.config.conftest import certificates  # noqa: F401
from tests.support.operations import perform
from tests.support.waiting import PATIENCE_S

SAMPLES = Path(__file__).parents[1] / "config" / "samples"
DEFINITIONS = Path(__file__).parent / "definitions"
MEMORY = total_memory(Settings())
MANAGEMENT = {"rabbitmq_management", "rabbitmq_management_agent", "rabbitmq_web_dispatch"}


def node_on(make_node, name, **variables):
    """Not started yet. A sample's ports are ones that the node has claimed."""
    node = make_node(workers=1, env={"RABBITMQ_CONFIG_FILES": str(SAMPLES / name)})
    ports = {
        "SAMPLE_PORT": node.port,
        "SAMPLE_PORT_2": second_port(node),
        "SAMPLE_HTTP_PORT": node.port + 10_000,
    }
    node.env |= {variable: str(value) for variable, value in (ports | variables).items()}
    return node


def start_on(make_node, name, **variables):
    return node_on(make_node, name, **variables).start()


def second_port(node):
    return node.port + 10_020


def copy_with_own_ports(node, name, target):
    text = (SAMPLES / name).read_text().replace("15801", "HTTP_PORT").replace("5802", "SECOND_PORT")
    text = text.replace("5801", str(node.port)).replace("SECOND_PORT", str(second_port(node)))
    target.write_text(text.replace("HTTP_PORT", str(node.port + 10_000)))


def limits(node):
    status = json.loads(node.ctl("status", "--formatter", "json"))
    return status["vm_memory_high_watermark_limit"], status["disk_free_limit"]


def http_status(port, path, login=("guest", "guest")):
    options = {"trust_env": False, "verify": False, "timeout": PATIENCE_S}
    return httpx.get(f"http://127.0.0.1:{port}{path}", auth=login, **options).status_code


def speaks_amqp(port):
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as client:
        client.sendall(b"AMQP\0\0\x09\x01")
        return client.recv(1) == b"\x01"


def setting(node, key):
    return node.ctl("eval", f"application:get_env(rabbit, {key}).").strip()


def tuned(connection):
    parameters = connection._impl.params
    return parameters.channel_max, parameters.frame_max, parameters.heartbeat


def test_a_container_file_makes_only_its_own_user(make_node):
    node = start_on(make_node, "conf/container.conf")
    assert node.ctl("-s", "list_users") == "pilot\t[administrator, tug]\n"
    connection = node.connect("pilot", "slack-water", "harbour")
    assert tuned(connection)[2] == 0
    assert (setting(node, "consumer_timeout"), setting(node, "loopback_users")) == (
        "{ok,43200000}",
        "{ok,[]}",
    )
    connection.channel().queue_declare("harbour.tugs")
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
        connection.channel().queue_declare("elsewhere")


def test_tuning_reaches_clients_and_alarms(make_node):
    node = start_on(make_node, "conf/tuning.conf")
    assert tuned(node.connect()) == (48, 32768, 35)
    assert limits(node) == (1280 * 2**20, 150 * 10**6)
    channel = node.channel()
    channel.basic_publish("", "nowhere", bytes(2**21))
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="406"):
        channel.basic_publish("", "nowhere", bytes(2**21 + 1))


def test_quoted_passwords_log_in(make_node):
    node = start_on(make_node, "conf/quoting.conf", SAMPLE_SECRET="from#env", SAMPLE_SITE="north")
    passwords = {"hash": "bow", "single": "port#side = left", "double": '"in-quotes"', "equals": "a2VlbA=="}
    passwords |= {"spaces": "high tide", "digits": "0042", "fromenv": "from#env", "guest": "guest"}
    for login in passwords.items():
        assert node.connect(*login)._impl.server_properties["cluster_name"] == "dock-north-1"


def test_a_cluster_of_one_starts_alone_with_quorum_queues(make_node):
    node = start_on(make_node, "conf/cluster-of-one.conf")
    node.channel().queue_declare("q", durable=True)
    assert node.ctl("-s", "list_queues", "type") == "quorum\n"
    assert perform(node, "get_cluster_name") == "quay.example"


def test_a_file_from_notepad_makes_its_user(make_node):
    assert tuned(start_on(make_node, "conf/windows-crlf.conf").connect("purser", "line-feed"))[2] == 13


@pytest.mark.parametrize(
    ("name", "offered"),
    [("windows-bom.conf", (88, 14)), ("conf.d", (120, 24)), ("plugin-not-enabled.conf", (2047, 60))],
)
def test_clients_are_offered_the_files_channel_max_and_heartbeat(make_node, name, offered):
    assert tuned(start_on(make_node, f"conf/{name}").connect())[::2] == offered


def test_two_listeners_a_path_prefix_and_relative_limits(make_node):
    node = start_on(make_node, "conf/listeners.conf", RABBITMQ_ENABLED_PLUGINS="rabbitmq_management")
    assert speaks_amqp(node.port) and speaks_amqp(second_port(node))
    paths = ("/broker/api/overview", "/api/overview")
    assert [http_status(node.port + 10_000, path) for path in paths] == [200, 404]
    assert limits(node) == pytest.approx((0.75 * MEMORY, 0.02 * MEMORY), abs=1)


def test_tls_is_the_only_listener_and_asks_for_no_certificate(make_node, certificates):  # noqa: F811
    node = start_on(make_node, "conf/tls.conf", SAMPLE_CERTS=certificates.directory)
    node.connect(ssl_options=pika.SSLOptions(certificates.client_context(), "localhost"))
    assert [row["protocol"] for row in perform(node, "list_listeners")] == ["amqp/ssl"]
    [row] = perform(node, "list_connections")
    assert (row["ssl_protocol"], row["ssl_cipher"]) == ("tlsv1.2", "ECDHE-RSA-AES128-GCM-SHA256")


def test_definitions_named_by_a_management_key_replace_the_defaults(make_node):
    variables = {"SAMPLE_DEFINITIONS": DEFINITIONS / "handwritten.json"}
    node = start_on(
        make_node, "conf/load-definitions.conf", RABBITMQ_ENABLED_PLUGINS="rabbitmq_management", **variables
    )
    names = [[row["name"] for row in perform(node, listing)] for listing in ("list_users", "list_vhosts")]
    assert names == [["scribe"], ["/hand"]]


def start_on_terms(make_node, tmp_path, name, **options):
    node = make_node(env={"RABBITMQ_CONFIG_FILE": str(tmp_path / "classic")}, **options)
    copy_with_own_ports(node, name, tmp_path / "classic.config")
    node.env["RABBITMQ_NODE_PORT"] = str(node.port + 20_000)  # Only the file names the ports that are tried.
    return node.start()


def test_a_line_of_erlang_terms_is_found_without_its_extension(make_node, tmp_path):
    assert start_on_terms(make_node, tmp_path, "classic/minimal.config").connect().is_open


def test_a_file_in_erlang_terms_sets_up_the_node(make_node, tmp_path):
    node = start_on_terms(make_node, tmp_path, "classic/full-3.6.config", plugins="rabbitmq_management")
    login = ("skipper", '90%"calm"')
    connection = node.connect(*login, "/marina")
    assert (tuned(connection), connection._impl.server_properties["coast"]) == ((65535, 32768, 300), "east")
    assert speaks_amqp(second_port(node))
    assert http_status(node.port + 10_000, "/api/overview", login) == 200
    assert node.ctl("-s", "list_users") == "skipper\t[administrator, dog-watch]\n"
    assert perform(node, "list_permissions", vhost="/marina")[0]["configure"] == r"^marina\."
    assert limits(node) == pytest.approx((768 * 2**20, 0.02 * MEMORY), abs=1)


def test_advanced_config_beats_rabbitmq_conf_key_by_key(make_node):
    env = {"RABBITMQ_ADVANCED_CONFIG_FILE": str(SAMPLES / "classic/advanced.config")}
    node = make_node(
        workers=1, config="heartbeat = 9\nconsumer_timeout = 1000\nchannel_max = 7", env=env
    ).start()
    assert (tuned(node.connect())[::2], setting(node, "consumer_timeout")) == ((7, 41), "undefined")


def node_on_env_file(make_node, name, node_name, *unset):
    """The sample's node name is made unique, since the control socket goes by it."""
    node = make_node(workers=1)
    node.name, path = f"{node_name}-{node.port}@localhost", node.directory / "rabbitmq-env.conf"
    path.write_text(
        (SAMPLES / name).read_text().replace("@", f"-{node.port}@").replace("5801", str(node.port))
    )
    node.env |= {"RABBITMQ_CONF_ENV_FILE": str(path), "SAMPLE_PORT": str(node.port)}
    for variable in unset:
        del node.env[f"RABBITMQ_{variable}"]
    return node


def test_an_env_file_a_variable_and_a_listener_each_win_where_they_should(make_node):
    node = node_on_env_file(make_node, "env/plain.conf", "ferry", "NODENAME")
    node.env["RABBITMQ_NODE_PORT"] = str(second_port(node))
    assert node.start().connect()._impl.server_properties["cluster_name"] == node.name
    node.stop()
    node.env["RABBITMQ_NODENAME"] = node.name = f"real{node.port}@localhost"
    node.config_file.write_text(f"workers = 1\nlisteners.tcp.default = 127.0.0.1:{second_port(node)}")
    assert f"is running as {node.name}" in node.start().output
    assert [row["port"] for row in perform(node, "list_listeners")] == [second_port(node)]


def test_an_env_file_is_run_by_a_shell(make_node):
    unset = ("NODENAME", "NODE_PORT", "NODE_IP_ADDRESS", "MNESIA_BASE", "LOG_BASE")
    node = node_on_env_file(make_node, "env/shell.conf", "pier9", *unset).start()
    assert tuned(node.connect())[0] == 66
    assert (node.directory / "pier data" / node.name / "definitions.sqlite").exists()
    assert f"as {node.name}" in (node.directory / "logs" / f"{node.name}.log").read_text()
    assert (node.directory / "pier.pid").read_text() == str(node.process.pid)
    assert "Ping succeeded" in node.ctl("ping")


@pytest.mark.parametrize(
    ("name", "running", "missing"),
    [
        ("compact", {*MANAGEMENT, "rabbitmq_prometheus"}, []),
        ("dependencies-listed", MANAGEMENT, ["rabbitmq_shovel", "rabbitmq_shovel_management"]),
        ("obsolete-crlf", MANAGEMENT, ["rabbitmq_management_visualiser"]),
        ("none", set(), []),
    ],
)
def test_listed_plugins_serve_and_missing_ones_are_warned_of(make_node, name, running, missing):
    node = make_node(workers=1, config="management.tcp.ip = 127.0.0.1\nprometheus.tcp.ip = 127.0.0.1")
    shutil.copy(SAMPLES / "plugins" / name, node.directory / "enabled_plugins")
    assert set(perform(node.start(), "status")["active_plugins"]) == running
    assert re.findall(r"plugin (\w+) is enabled, but", node.log) == missing
    served = {"rabbitmq_management": (10_000, "/api/overview"), "rabbitmq_prometheus": (10_020, "/metrics")}
    for shift, path in (served[plugin] for plugin in served.keys() & running):
        assert http_status(node.port + shift, path) == 200
    assert len(perform(node, "list_listeners")) == 1 + len(served.keys() & running)
    for plugin in missing[:1]:
        assert node.run("leveret-plugins", "is_enabled", plugin).returncode == 69


@pytest.mark.parametrize(
    ("variable", "name", "cause"),
    [
        ("CONFIG_FILE", "conf/bad-value.conf", ":1: heartbeat: '45s'"),
        (
            "CONFIG_FILE",
            "conf/bad-unknown-key.conf",
            "'disk_free_limit.absolut'; did you mean 'disk_free_limit.absolute'?",
        ),
        ("CONFIG_FILE", "classic/bad-trailing-comma.config", ":5: syntax error"),
        ("ENABLED_PLUGINS_FILE", "plugins/bad-no-full-stop", "expected a full stop"),
    ],
)
def test_a_mistake_ends_the_server_with_one_line(make_node, variable, name, cause):
    done = make_node(env={f"RABBITMQ_{variable}": str(SAMPLES / name)}).run("leveret-server")
    [line] = done.stderr.splitlines()
    assert (done.returncode, name in line, cause in line) == (1, True, True)
