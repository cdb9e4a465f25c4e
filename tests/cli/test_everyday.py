import os

import pytest

from tests.cli import everyday
from tests.support.node import BIN

RABBITMQ_NAMES = {
    "rabbitmqctl": "leveretctl",
    "rabbitmq-diagnostics": "leveret-diagnostics",
    "rabbitmq-plugins": "leveret-plugins",
}


@pytest.mark.timeout(300)
def test_everyday_commands_answer_as_rabbitmq_does_under_its_names(node, tmp_path):
    for theirs, ours in RABBITMQ_NAMES.items():
        (tmp_path / theirs).symlink_to(BIN / ours)
    environment = node.env | {"PATH": f"{tmp_path}:{os.defpath}"}
    assert everyday.transcript(node.port, environment) == everyday.SCRIPT.read_text()
