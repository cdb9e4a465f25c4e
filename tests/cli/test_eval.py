import json
import os

import pytest

from broker.amqp.errors import PreconditionFailed
from tests.support.operations import perform

LOGIN = 'rabbit_access_control:check_user_pass_login(list_to_binary("{}"), list_to_binary("{}")).'


def answer(node, expression):
    return perform(node, "evaluate", expression=expression)


@pytest.mark.parametrize(
    ("password", "written"), [("two words", "two words"), ('a"), b\\', 'a\\"), b\\\\'), ("pä%ß", "pä%ß")]
)
def test_puppet_can_check_a_password(tenant, password, written):
    perform(tenant.node, "put_user", name=tenant.name, password=password, tags=["monitoring"])
    accepted = answer(tenant.node, LOGIN.format(tenant.name, written))
    assert accepted.startswith(f'{{ok,{{user,<<"{tenant.name}">>,[monitoring],')
    assert "refused" not in accepted
    for user, wrong in ((tenant.name, written + "x"), (tenant.name, ""), ("nobody", "\\x{D800}")):
        assert answer(tenant.node, LOGIN.format(user, wrong)).startswith("{refused,")


def test_the_node_and_its_directories(shared_node):
    assert answer(shared_node, " erlang : node( ) . % who?") == shared_node.name
    assert answer(shared_node, "os:getpid().") == f'"{shared_node.process.pid}"'
    assert answer(shared_node, "rabbit_mnesia:dir().") == f'"{shared_node.data_dir}"'
    printed = shared_node.ctl("eval", "application:get_env(rabbit, plugins_dir).", "--formatter", "json")
    word, directory = json.loads(printed)["value"]
    assert (word, os.path.isdir(directory)) == ("ok", True)


def test_every_setting_can_be_had_as_json(shared_node):
    printed = shared_node.ctl("eval", "application:get_all_env(rabbit).", "--formatter", "json")
    assert ["channel_max", 2047] in json.loads(printed)["value"]
    applications = dict(json.loads(shared_node.ctl("environment", "--formatter", "json"))["value"])
    assert ["channel_max", 2047] in applications["rabbit"]


@pytest.mark.parametrize(
    "expression",
    [
        "1 + 1.",
        "node(), halt().",
        "node(). halt().",
        "node(hunter2).",
        '"node"().',
        'os:cmd("echo hunter2").',
        "application:get_env(rabbit, node()).",
        'rabbit_access_control:check_user_pass_login(list_to_binary(1), <<"hunter2">>).',
        "node(" + "[" * 1000,
    ],
)
def test_other_code_is_refused_and_not_quoted(shared_node, expression):
    with pytest.raises(PreconditionFailed, match="runs no Erlang") as refusal:
        answer(shared_node, expression)
    assert "hunter2" not in str(refusal.value)


def test_changing_a_setting_is_told_where_to_go(shared_node):
    done = shared_node.run("leveretctl", "eval", "application:set_env(rabbit, consumer_timeout, 1000).")
    assert (done.returncode, "rabbitmq.conf" in done.stderr) == (65, True)


def test_an_expression_may_come_from_a_file_or_standard_input(shared_node, tmp_path):
    (tmp_path / "code").write_bytes(b"\xef\xbb\xbf% A comment.\r\nnode().\r\n")
    assert shared_node.ctl("eval_file", tmp_path / "code") == shared_node.name + "\n"
    assert shared_node.run("leveretctl", "eval", stdin="node().\n").stdout == shared_node.name + "\n"
    done = shared_node.run("leveretctl", "eval", stdin="node()." + " " * 2**21 + "halt().")
    assert (done.returncode, "longer than" in done.stderr) == (65, True)
