"""Nodes started on the sample files, as a client and the commands see them."""

import json
from pathlib import Path

import pika
import pytest

from tests.support.operations import perform

SAMPLES = Path(__file__).parents[1] / "config" / "samples"


def start_on(make_node, name, **variables):
    return make_node(workers=1, env={"RABBITMQ_CONFIG_FILES": str(SAMPLES / name), **variables}).start()


def tuned(connection):
    parameters = connection._impl.params
    return parameters.channel_max, parameters.frame_max, parameters.heartbeat


def test_a_container_file_makes_only_its_own_user(make_node):
    node = start_on(make_node, "conf/container.conf")
    assert node.ctl("-s", "list_users") == "pilot\t[administrator, tug]\n"
    connection = node.connect("pilot", "slack-water", "harbour")
    connection.channel().queue_declare("harbour.tugs")
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
        connection.channel().queue_declare("elsewhere")


def test_tuning_reaches_clients_and_alarms(make_node):
    node = start_on(make_node, "conf/tuning.conf")
    assert tuned(node.connect()) == (48, 32768, 35)
    status = json.loads(node.ctl("status", "--formatter", "json"))
    assert (status["vm_memory_high_watermark_limit"], status["disk_free_limit"]) == (
        1280 * 2**20,
        150 * 10**6,
    )


def test_quoted_passwords_log_in(make_node):
    node = start_on(make_node, "conf/quoting.conf", SAMPLE_SECRET="from#env", SAMPLE_SITE="north")
    for login in (("single", "port#side = left"), ("double", '"in-quotes"'), ("fromenv", "from#env"), ()):
        assert node.connect(*login)._impl.server_properties["cluster_name"] == "dock-north-1"


def test_a_cluster_of_one_starts_alone_with_quorum_queues(make_node):
    node = start_on(make_node, "conf/cluster-of-one.conf")
    node.channel().queue_declare("q", durable=True)
    assert node.ctl("-s", "list_queues", "type") == "quorum\n"
    assert perform(node, "get_cluster_name") == "quay.example"


def test_a_file_in_erlang_terms_sets_up_the_node(make_node, tmp_path):
    node = make_node(env={"RABBITMQ_CONFIG_FILE": str(tmp_path / "classic")})
    text = (SAMPLES / "classic/full-3.6.config").read_text()
    (tmp_path / "classic.config").write_text(
        text.replace("5802", str(node.port + 10_020)).replace("5801", str(node.port))
    )
    connection = node.start().connect("skipper", '90%"calm"', "/marina")
    assert (tuned(connection)[1:], connection._impl.server_properties["coast"]) == ((32768, 300), "east")
    assert len(perform(node, "list_listeners")) == 2


def test_a_plugin_that_is_not_here_is_warned_of_and_never_shown_running(make_node):
    node = make_node(workers=1, plugins="rabbitmq_shovel").start()
    assert "rabbitmq_shovel" in node.log
    assert perform(node, "status")["active_plugins"] == []
    assert node.run("leveret-plugins", "is_enabled", "rabbitmq_shovel").returncode == 69


def test_a_mistake_ends_the_server_with_one_line(make_node):
    done = make_node(env={"RABBITMQ_CONFIG_FILE": str(SAMPLES / "conf/bad-value.conf")}).run("leveret-server")
    assert (done.returncode, done.stderr.count("\n"), "heartbeat: '45s'" in done.stderr) == (1, 1, True)
