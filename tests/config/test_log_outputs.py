"""Formats, files by category, syslog and the journal. Every server here is the test's own."""

import gzip
import json
import logging
import os
import re
import socket
import ssl

import pytest
import trustme

from broker import logs
from broker.config.settings import LogSettings
from broker.logs import syslog
from broker.logs.outputs import ToJournal
from tests.support.waiting import PATIENCE_S, eventually

connection = logging.getLogger("leveret.connection")
queue = logging.getLogger("leveret.queue")


def fail():
    try:
        raise ValueError("two\nlines")
    except ValueError:
        connection.exception("failed")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("time_format = epoch_secs; level_format = uc4", r"\d{10}\.\d+ \[WARN\] <\d+> queue: a \$msg"),
        ("time_format = rfc3339_T; level_format = lc3", r"[\d-]{10}T[\d:.+-]+ \[wrn\] .*"),
        ("time_format = lager_default; level_format = uc", r"[\d-]{10} [\d:]{8}\.\d{3} \[WARNING\] .*"),
        ("plaintext.format = $level|$msg|$gl|$pid", r"warning\|a \$msg\|\|<\d+>"),
    ],
)
def test_the_text_of_a_record_can_be_shaped(configure, lines, expected):
    path = configure("".join(f"log.file.formatter.{line}\n" for line in lines.split("; ")))
    queue.warning("a $msg")
    assert re.fullmatch(expected + "\n", path.read_text())


def test_json_fields_are_ordered_renamed_and_dropped(configure):
    path = configure(
        "log.file.formatter = json\nlog.file.formatter.time_format = epoch_usecs\n"
        "log.file.formatter.json.field_map = verbosity:v time:ts msg *:-\n"
        "log.file.formatter.json.verbosity_map = debug:7 info:6 *:0"
    )
    queue.info("a")
    queue.error("b")
    records = list(map(json.loads, path.read_text().splitlines()))
    assert [list(one) for one in records] == [["v", "ts", "msg"]] * 2
    assert [(one["v"], one["ts"] > 10**15) for one in records] == [(6, True), (0, True)]


def test_single_line_holds_for_a_traceback(configure):
    path = configure("log.file.formatter.single_line = on")
    fail()
    [line] = path.read_text().splitlines()
    assert line.endswith("ValueError: two lines")


def test_a_category_with_a_file_leaves_the_main_one_and_rotates_by_itself(configure):
    path = configure("log.connection.file = clients.log\nlog.connection.rotation.size = 1")
    for logger, text in ((connection, "c1"), (queue, "q1"), (connection, "c2"), (queue, "q2")):
        logger.info(text)
    written = {file.name: re.findall(r": (\w+)\n", file.read_text()) for file in path.parent.iterdir()}
    assert written == {path.name: ["q1", "q2"], "clients.log": ["c2"], "clients.log.0": ["c1"]}


def test_old_files_are_compressed_however_quickly_they_rotate(configure):
    path = configure(
        "log.file.rotation.size = 1\nlog.file.rotation.count = 2\nlog.file.rotation.compress = true"
    )
    for number in range(5):
        queue.info("%d", number)
    names = [path.name, f"{path.name}.0.gz", f"{path.name}.1.gz"]
    eventually(lambda: sorted(os.listdir(path.parent)) == names)
    assert [gzip.decompress((path.parent / name).read_bytes())[-2:] for name in names[1:]] == [b"3\n", b"2\n"]


def listener(kind=socket.SOCK_STREAM):
    """It is bound, and a TCP one is yet to listen."""
    server = socket.socket(type=kind)
    server.bind(("127.0.0.1", 0))
    server.settimeout(PATIENCE_S)
    return server


def to(server, *lines):
    lines = ("ip = 127.0.0.1", f"port = {server.getsockname()[1]}", *lines)
    return "log.syslog = true\n" + "".join(f"log.syslog.{line}\n" for line in lines)


def next_frame(stream):
    size = b""
    while (digit := stream.recv(1)).isdigit():
        size += digit
    return stream.makefile("rb", buffering=0).read(int(size)).decode()


def test_syslog_gets_rfc_3164_over_udp_by_default_and_a_message_for_each_line(configure):
    with listener(socket.SOCK_DGRAM) as server:
        configure(to(server))
        fail()
        head = rf"<27>[A-Z][a-z]{{2}} [ \d]\d [\d:]{{8}} \S+ rabbitmq-server\[{os.getpid()}\] connection - "
        assert re.fullmatch(head + "failed", server.recv(9999).decode())
        assert re.fullmatch(head + " +Traceback.*", server.recv(9999).decode())


def test_syslog_over_tcp_waits_for_its_server_and_finds_it_again(configure):
    with listener() as server:
        options = (
            "transport = tcp",
            "protocol = rfc5424",
            "facility = local1",
            "identity = mq",
            "level = error",
        )
        path = configure(to(server, *options, "multiline_mode = true"))
        queue.warning("below the level")
        fail()
        eventually(lambda: "cannot send to syslog" in path.read_text())
        server.listen()
        with server.accept()[0] as first:
            assert re.fullmatch(r"(?s)<139>1 \S+ \S+ mq \d+ connection - failed\n.*lines", next_frame(first))
        queue.error("ü")
        with server.accept()[0] as second:
            assert next_frame(second).endswith(" queue - ü")


def test_a_syslog_server_that_reads_nothing_holds_nobody_up(configure):
    with listener() as server:
        server.listen()
        path = configure(to(server, "transport = tcp"))
        for _ in range(3 * syslog.WAITING_MAX):
            queue.info("x" * 8000)
        assert path.read_text().count("x\n") == 3 * syslog.WAITING_MAX


@pytest.mark.parametrize("is_trusted", [True, False])
def test_syslog_over_tls_goes_only_to_a_verified_server(configure, certificates, is_trusted):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (certificates.authority if is_trusted else trustme.CA()).issue_cert("127.0.0.1").configure_cert(context)
    with listener() as server:
        server.listen()
        path = configure(
            to(server, "transport = tls", f"ssl_options.cacertfile = {certificates.directory}/ca.pem")
        )
        queue.info("secret")
        if is_trusted:
            with context.wrap_socket(server.accept()[0], server_side=True) as stream:
                assert re.fullmatch(r"<30>1 .* queue - secret", next_frame(stream))
        else:
            with pytest.raises(OSError):
                context.wrap_socket(server.accept()[0], server_side=True)
            assert eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in path.read_text())


def test_syslog_is_set_up_by_erlang_terms_too(site, certificates):
    options = f'[{{cacertfile, "{certificates.directory}/ca.pem"}}, {{log_alert, false}}]'
    terms = f"""[{{rabbit, [{{log, [{{syslog, [{{enabled, true}}]}}]}}]}},
        {{syslog, [{{protocol, {{rfc5424, tls, {options}}}}}, {{dest_host, {{127,0,0,2}}}}]}}]."""
    found = site.settings("", terms).log.syslog
    assert (found.enabled, found.transport, found.host) == (True, "tls", "127.0.0.2")
    assert found.ssl_options.cacertfile == f"{certificates.directory}/ca.pem"
    assert "verify_fun is not supported" in site.refusal("", terms.replace("log_alert", "verify_fun"))


def test_every_process_of_a_node_reaches_syslog_to_the_last_record(make_node):
    with listener(socket.SOCK_DGRAM) as server:
        node = make_node(workers=1, config=to(server)).start()
        node.connect().close()
        worker = node.children()["worker 0"].pid
        received = ""
        while not re.search(rf"\[{worker}\] connection - .* is open", received):
            received = server.recv(9999).decode()
        node.stop()
        while "Leveret has stopped" not in received:
            received = server.recv(9999).decode()
        assert f"[{node.process.pid}] node - " in received


def test_the_journal_gets_fields_that_a_message_cannot_forge(configure, tmp_path):
    configure()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(tmp_path / "journal"))
        output = ToJournal('SYSLOG_IDENTIFIER="mq" ERL_PID=pid site="a b"', str(tmp_path / "journal"))
        logs.add_output(output, LogSettings(), None)
        queue.warning("a\nPRIORITY=0")
        data, fields = journal.recv(9999), {}
    while data:
        name, data = data.split(b"\n", 1)
        size = int.from_bytes(data[:8], "little")
        fields[name.decode()], data = data[8 : 8 + size].decode(), data[9 + size :]
    assert fields == {
        "SYSLOG_IDENTIFIER": "mq",
        "SITE": "a b",
        "PRIORITY": "4",
        "SYSLOG_PID": str(os.getpid()),
        "CATEGORY": "queue",
        "MESSAGE": r"a\nPRIORITY=0",
    }
