import random
import struct

import pytest

from broker.ipc.store_protocol import log_id
from broker.native._c import lib
from broker.native.record_file import FORMAT_VERSION
from broker.store.errors import StoreRefused
from tests.store.client import Client, batch_of, body_for

LOG = log_id(9, 0)
SUFFIXES = [".journal", ".idx", ".rdq", ".checkpoint"]
HOLDER = {".idx": 2, ".rdq": 7, ".journal": 12}  # An index whose body is in such a file.


@pytest.fixture
def stored(start):
    """Messages in segments, in an .rdq file and in the journal."""
    client = start(embed_below=200)
    bodies = client.publish(LOG, range(6), 40) | client.publish(LOG, range(6, 10), 250)
    client.rest()
    client.settle(LOG, (0, 1))
    client.restart()
    client.rest()
    bodies |= client.publish(LOG, range(10, 15), 40)
    del bodies[0]
    return client, bodies


def only_file(client, suffix):
    (path,) = client.files(suffix)
    return path


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :]


def snapshot(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def recover_copy(client, directory, files):
    directory.mkdir(exist_ok=True)
    for path in directory.iterdir():
        path.unlink()
    for name, data in files.items():
        (directory / name).write_bytes(data)
    copy = Client(directory, **client.options | {"durable": False})
    try:
        return copy.contents(LOG)
    finally:
        copy.store.close()


def data_files(client):
    return {name: data for name, data in snapshot(client.directory).items() if "reserve" not in name}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_flipped_byte_anywhere_loses_at_most_one_message(stored, tmp_path, caplog, suffix):
    client, bodies = stored
    files, name = data_files(client), only_file(client, suffix).name
    files = {name: data[:4096] for name, data in files.items()}
    for position in range(0, len(files[name].rstrip(b"\0")), 3):
        caplog.clear()
        found = recover_copy(client, tmp_path / "copy", files | {name: flipped(files[name], position)})
        assert found.items() <= bodies.items()
        assert len(bodies) - len(found) <= (suffix != ".checkpoint")
        assert found == bodies or any(suffix in line or ".rdq" in line for line in caplog.messages)


@pytest.mark.parametrize("suffix", HOLDER)
def test_the_log_names_the_message_that_damage_cost(stored, caplog, suffix):
    client, bodies = stored
    path, index = only_file(client, suffix), HOLDER[suffix]
    data = path.read_bytes()
    path.write_bytes(flipped(data, data.index(bodies.pop(index))))
    client.restart()

    assert client.contents(LOG) == bodies
    assert client.open(9)[LOG].messages == len(bodies)
    (line,) = caplog.messages
    assert path.name in line
    assert f"index {index}" in line
    assert "queue id 9" in line


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_appended_garbage_loses_nothing(stored, suffix):
    client, bodies = stored
    with only_file(client, suffix).open("ab") as file:
        file.write(random.Random(1).randbytes(10_000))
    client.restart()
    assert client.contents(LOG) == bodies


@pytest.mark.parametrize(("suffix", "lost"), [(".journal", {12, 13, 14}), (".rdq", {7, 8, 9})])
@pytest.mark.parametrize(
    "tail", [b"", bytes(5000), random.Random(2).randbytes(5000)], ids=["cut", "zero", "junk"]
)
def test_a_torn_tail_loses_only_what_it_held(stored, suffix, lost, tail):
    client, bodies = stored
    path = only_file(client, suffix)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(bodies[HOLDER[suffix]]) + 5] + tail)
    client.restart()
    bodies |= client.publish(LOG, range(20, 22), 250)
    client.restart()
    assert client.contents(LOG) == {index: body for index, body in bodies.items() if index not in lost}


@pytest.mark.parametrize(("suffix", "lost"), [(".idx", range(10)), (".rdq", range(6, 10))])
def test_a_missing_file_loses_only_what_it_held(stored, caplog, suffix, lost):
    client, bodies = stored
    only_file(client, suffix).unlink()
    client.restart()
    assert client.contents(LOG) == {index: body for index, body in bodies.items() if index not in lost}
    assert "damaged or missing" in caplog.text


@pytest.mark.parametrize("size", [0, 30])
def test_without_a_checkpoint_the_index_is_rebuilt_from_its_files(stored, caplog, size):
    client, bodies = stored
    path = only_file(client, ".checkpoint")
    path.write_bytes(path.read_bytes()[:size])
    client.restart()
    client.rest()
    assert client.contents(LOG) == bodies | {0: body_for(0, 40)}
    assert "Acknowledged messages may come back" in caplog.text


def test_records_quoted_in_a_body_are_not_taken_for_records(start):
    client = start()
    client.publish(log_id(1, 0), range(3))
    quoted = only_file(client, ".journal").read_bytes()[:1000]
    client.settle(log_id(1, 0), (0, 3))
    client.append(LOG, 0, batch_of([quoted, b"next"]))
    client.store.commit()
    path = only_file(client, ".journal")
    data = path.read_bytes()
    path.write_bytes(flipped(data, data.rindex(b"\xe1\x7e\xa7", 0, data.rindex(b"LEVERET"))))
    client.restart()
    assert (client.contents(log_id(1, 0)), client.contents(LOG)) == ({}, {1: b"next"})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_newer_format_is_refused_untouched(stored, suffix):
    client, _ = stored
    path = only_file(client, suffix)
    head = b"LEVERET\n" + struct.pack("<I", FORMAT_VERSION + 1)
    path.write_bytes(head + struct.pack("<I", lib.crc32c(0, head, len(head))) + path.read_bytes()[16:])
    before = snapshot(client.directory)
    with pytest.raises(StoreRefused, match=f"{path.name} has storage format {FORMAT_VERSION + 1}"):
        Client(client.directory, live_queues=set())
    assert snapshot(client.directory) == before


def test_foreign_files_are_left_alone(start, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "notes.rdq").write_text("mine")
    client = start()
    client.rest()
    assert (tmp_path / "store" / "notes.rdq").read_text() == "mine"
