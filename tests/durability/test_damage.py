"""Files that changed while the node was down."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.support.node import Node
from tests.support.traffic import body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S

COUNT = 400


def size_of(number):
    return 5000 if number % 2 else 200


@pytest.fixture(scope="module")
def intact_data(tmp_path_factory):
    """It holds messages in the journal, in the queue index and in a body file."""
    node = Node(tmp_path_factory.mktemp("intact"), workers=1, config="queue_index_max_journal_entries = 100")
    with contextlib.closing(node):
        declare(node.start(), "q")
        for first in range(0, COUNT, 40):
            fill(node, "q", range(first, first + 40), size_of)
        node.stop()
    return node.data_dir


@pytest.fixture
def stopped(make_node, intact_data):
    node = make_node(workers=1)
    shutil.copytree(intact_data, node.data_dir)
    return node


def stored_files(node):
    return sorted((node.data_dir / "msg_store_persistent").iterdir())


def copies_of(node, number):
    wanted = body_for(number, size_of(number))
    found = [(file, at) for file in stored_files(node) if (at := file.read_bytes().find(wanted)) >= 0]
    assert found
    return found


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x10
    file.write_bytes(data)


def test_a_flipped_byte_loses_only_its_own_message_and_the_log_names_the_file(stopped):
    damaged = {number: copies_of(stopped, number) for number in (10, 21, COUNT - 2)}
    for copies in damaged.values():
        for file, at in copies:
            flip(file, at + 50)

    back = numbers_of(drain(stopped.start(), "q"))

    assert back == [number for number in range(COUNT) if number not in damaged]
    assert depth(stopped, "q") == 0
    for copies in damaged.values():
        assert any(file.name in stopped.log for file, _ in copies)


def test_a_torn_tail_loses_only_what_was_torn(stopped):
    for file, at in copies_of(stopped, COUNT - 1) + copies_of(stopped, COUNT - 2):
        file.write_bytes(file.read_bytes()[: at + 50])

    fill(stopped.start(), "q", [COUNT], size_of)

    assert numbers_of(drain(stopped.restart(cleanly=False), "q")) == [*range(COUNT - 2), COUNT]


def test_garbage_behind_every_file_and_damage_to_its_head_lose_nothing(stopped):
    for file in stored_files(stopped):
        file.write_bytes(file.read_bytes() + bytes(range(256)) * 3)
        flip(file, 9)
    (stopped.data_dir / "msg_store_persistent" / "notes.txt").write_text("an operator's")

    assert numbers_of(drain(stopped.start(), "q")) == list(range(COUNT))


def test_a_damaged_checkpoint_and_damaged_marks_lose_nothing(stopped):
    checkpoints = [file for file in stored_files(stopped) if file.suffix == ".checkpoint"]
    assert checkpoints
    for file in checkpoints:
        flip(file, 40)
    flip(stopped.data_dir / "delivered.marks", -1)

    back = drain(stopped.start(), "q")

    assert numbers_of(back) == list(range(COUNT))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def make_store_newer(node):
    head = b"LEVERET\n" + (99).to_bytes(4, "little")
    for file in stored_files(node):
        file.write_bytes(head + crc32c(head).to_bytes(4, "little") + file.read_bytes()[16:])


def make_definitions_newer(node):
    with contextlib.closing(sqlite3.connect(node.data_dir / "definitions.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")


def wreck_definitions(node):
    (node.data_dir / "definitions.sqlite").write_bytes(b"not a database" * 100)


def remove_definitions(node):
    (node.data_dir / "definitions.sqlite").unlink()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (make_store_newer, "storage format 99"),
        (make_definitions_newer, "format version 99"),
        (wreck_definitions, "definitions.sqlite"),
        (remove_definitions, "definitions.sqlite"),
    ],
)
def test_data_that_cannot_be_understood_is_refused_untouched(stopped, change, complaint):
    def contents():
        files = [*stored_files(stopped), *stopped.data_dir.glob("de*")]
        return {file.name: hash(file.read_bytes()) for file in files}

    change(stopped)
    before = contents()

    assert stopped.launch().process.wait(PATIENCE_S) == 1

    (line,) = stopped.output.splitlines()
    assert complaint in line
    assert contents() == before
