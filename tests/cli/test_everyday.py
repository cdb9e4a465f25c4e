import os
import re

import pytest

from broker.cli import framework
from tests.cli import everyday
from tests.support.node import BIN
from tests.support.rabbitmq import RabbitMQ, slow_start

RABBITMQ_NAMES = {
    "rabbitmqctl": "leveretctl",
    "rabbitmq-diagnostics": "leveret-diagnostics",
    "rabbitmq-plugins": "leveret-plugins",
    "rabbitmq-queues": "leveret-queues",
    "rabbitmq-upgrade": "leveret-upgrade",
}


@pytest.mark.timeout(600)
def test_everyday_commands_answer_as_rabbitmq_does_under_its_names(node, tmp_path):
    for theirs, ours in RABBITMQ_NAMES.items():
        (tmp_path / theirs).symlink_to(BIN / ours)
    environment = node.env | {"PATH": f"{tmp_path}:{os.defpath}"}
    assert everyday.transcript(node.port, environment) == everyday.SCRIPT.read_text()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_rabbitmq_gives_the_answers_on_file(tmp_path):
    with RabbitMQ(tmp_path, config="log.exchange = true").start() as rabbit:
        assert everyday.transcript(rabbit.port, rabbit.env) == everyday.SCRIPT.read_text()


@slow_start
def test_each_command_of_rabbitmq_is_built_or_refused_with_a_reason(tmp_path):
    with RabbitMQ(tmp_path, plugins="rabbitmq_management") as rabbit:
        for theirs, tool in zip(RABBITMQ_NAMES, framework.TOOLS, strict=True):
            names = set(re.findall(r"(?m)^   (\w+) ", rabbit.run(theirs, "help").stdout))
            assert "help" in names
            assert names - framework.commands_of(tool).keys() <= {"help", "autocomplete"}, theirs
