import json
import logging
import multiprocessing
import os
from datetime import datetime

import pytest

from broker import logs
from broker.config.errors import ConfigError
from broker.config.schedule import parse_schedule
from broker.logs.formats import MESSAGE_LENGTH_MAX

connection = logging.getLogger("leveret.connection")
queue = logging.getLogger("leveret.queue.paging")


def messages(text):
    return [line.split(": ", 1)[1] for line in text.splitlines()]


def test_by_default_info_goes_to_the_file_and_nothing_to_the_console(configure, capsys):
    path = configure()
    connection.debug("hidden")
    connection.error("shown")
    assert path.read_text().endswith(f" [error] <{os.getpid()}> connection: shown\n")
    assert messages(path.read_text()) == ["shown"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("conf", "variables"), [("log.console = true", {}), ("log.file = a", {"RABBITMQ_LOGS": "-"})]
)
def test_the_console_replaces_the_file(configure, capsys, conf, variables):
    assert configure(conf, **variables) is None
    connection.info("shown")
    assert messages(capsys.readouterr().out) == ["shown"]


def test_the_environment_can_choose_standard_error(configure, capsys):
    assert configure(RABBITMQ_LOGS="-stderr") is None
    connection.info("shown")
    assert messages(capsys.readouterr().err) == ["shown"]


def test_the_environment_beats_the_configured_path(configure, tmp_path):
    conf = f"log.dir = {tmp_path}/dir\nlog.file = a.log"
    assert configure(conf) == tmp_path / "dir/a.log"
    assert configure(conf, RABBITMQ_LOG_BASE=tmp_path / "base") == tmp_path / "base/a.log"
    assert configure(conf, RABBITMQ_LOGS=tmp_path / "b.log") == tmp_path / "b.log"


def test_categories_and_outputs_have_their_own_levels(configure, capsys):
    path = configure("log.queue.level = debug\nlog.console = true\nlog.console.level = error\nlog.file = a")
    connection.debug("connection debug")
    queue.debug("queue debug")
    queue.error("queue error")
    assert messages(path.read_text()) == ["queue debug", "queue error"]
    assert messages(capsys.readouterr().out) == ["queue error"]


def test_set_level_overrides_every_category(configure):
    path = configure("log.connection.level = none")
    connection.critical("hidden")
    logs.set_level("debug")
    connection.debug("shown")
    assert messages(path.read_text()) == ["shown"]
    with pytest.raises(ValueError, match="not a log level"):
        logs.set_level("loud")


def test_a_name_cannot_forge_a_line_or_reach_the_terminal(configure):
    path = configure()
    connection.info("user %s", "ü\r\n\x1b[2J\x9b\u2028\u202e")
    assert messages(path.read_text()) == [r"user ü\r\n\x1b[2J\x9b\u2028\u202e"]


def test_a_huge_message_is_cut(configure):
    path = configure()
    connection.info("x" * (MESSAGE_LENGTH_MAX + 5))
    assert path.read_text().endswith("x... (5 more characters)\n")


def test_a_traceback_is_indented_and_harmless(configure):
    path = configure()
    connection.error("failed", exc_info=ValueError("a\nforged\x1b"))
    assert path.read_text().splitlines()[1:] == ["    ValueError: a", r"    forged\x1b"]


def test_json_records_are_one_line_each(configure):
    path = configure("log.file.formatter = json")
    connection.warning("a\nb")
    [record] = map(json.loads, path.read_text().splitlines())
    assert (record["level"], record["msg"]) == ("warning", "a\nb")


def test_a_file_moved_away_is_started_afresh(configure):
    path = configure()
    connection.info("old")
    moved = path.rename(path.with_suffix(".old"))
    connection.info("new")
    assert (messages(moved.read_text()), messages(path.read_text())) == (["old"], ["new"])
    path.unlink()
    logs.reopen()
    assert path.exists()


def test_a_log_that_cannot_be_opened_stops_the_start(configure, site):
    with pytest.raises(ConfigError, match="cannot write the log"):
        configure(RABBITMQ_LOG_BASE=site.write("file", ""))


def test_a_full_disk_does_not_disturb_the_caller(configure, capsys):
    configure(RABBITMQ_LOGS="/dev/full")
    connection.error("lost")
    assert capsys.readouterr() == ("", "")


def write_records(writer):
    for number in range(200):
        connection.info("%d-%d", writer, number)


# From Python 3.12 a fork beside pytest's threads warns, and the warning would land in this log.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_rotation_among_processes_loses_no_record(configure):
    path = configure("log.file.rotation.size = 2000\nlog.file.rotation.count = 50")
    writers = [multiprocessing.get_context("fork").Process(target=write_records, args=(n,)) for n in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    written = [message for file in path.parent.iterdir() for message in messages(file.read_text())]
    assert sorted(written) == sorted(f"{writer}-{number}" for writer in range(4) for number in range(200))
    assert all(2000 <= file.stat().st_size < 3000 for file in path.parent.glob("*.log.*"))


def test_only_the_newest_files_are_kept(configure):
    path = configure("log.file.rotation.size = 1\nlog.file.rotation.count = 2")
    for word in "abcd":
        connection.info(word)
    assert [messages(file.read_text()) for file in sorted(path.parent.iterdir())] == [["d"], ["c"], ["b"]]


def test_a_file_from_before_the_scheduled_time_is_rotated(configure):
    path = configure("log.file.rotation.date = $M1D0")
    connection.info("old")
    os.utime(path, (0, 0))
    connection.info("new")
    assert [messages(file.read_text()) for file in sorted(path.parent.iterdir())] == [["new"], ["old"]]


@pytest.mark.parametrize(
    ("notation", "latest"),
    [
        ("$H45", "03-04 09:45"),
        ("$D0", "03-04 00:00"),
        ("$D23", "03-03 23:00"),
        ("$W0D23", "03-01 23:00"),
        ("$M5D6", "02-05 06:00"),
        ("$MLD0", "02-28 00:00"),
    ],
)
def test_schedules(notation, latest):
    wednesday = datetime(2026, 3, 4, 10, 30)
    assert f"{parse_schedule(notation).latest(wednesday):%m-%d %H:%M}" == latest
