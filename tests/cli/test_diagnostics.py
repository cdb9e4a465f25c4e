"""The commands that look into a node."""

import base64
import datetime
import hashlib
import json
import subprocess

import pika
import pytest
import trustme
from click.testing import CliRunner

from broker.cli import framework
from tests.support.node import BIN
from tests.support.operations import perform
from tests.support.waiting import eventually

COOKIE = "COOKIESECRETCOOKIESECRET"


def diagnose(node, *arguments):
    done = node.run("leveret-diagnostics", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_json(node, *arguments):
    return json.loads(diagnose(node, *arguments, "--formatter", "json"))


def test_a_report_holds_every_vhost_and_no_secret(make_node):
    variables = {
        "RABBITMQ_ERLANG_COOKIE": COOKIE,
        "RABBITMQ_DEFAULT_PASS": "firstSECRET",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-setcookie flagSECRET",
        "RABBITMQ_OWN": "ownSECRET",
    }
    node = make_node(workers=1, env=variables, config="distribution.listener.interface = 127.0.0.1").start()
    perform(node, "put_vhost", name="shop")
    perform(node, "declare_queue", vhost="shop", name="orders")
    perform(node, "set_global_parameter", name="token", value="globalSECRET")
    upstream = {"uri": f"amqp://ann:uriSECRET@127.0.0.1:{node.port}"}
    perform(node, "set_parameter", vhost="shop", component="federation-upstream", name="up", value=upstream)
    channel = node.connect("guest", "firstSECRET").channel()
    channel.queue_declare("mail", durable=True)
    channel.basic_publish("", "mail", b"bodySECRET")
    channel.basic_consume("mail", lambda *_: None, consumer_tag="postman")
    hashed = perform(node, "list_users")[0]["password_hash"]
    for formatter in ("table", "json"):
        report = node.ctl("report", "--formatter", formatter)
        for shown in (
            "orders",
            "postman",
            "federation-upstream",
            "RABBITMQ_OWN",
            "channel_max",
            str(node.data_dir),
        ):
            assert shown in report
        assert "SECRET" not in report
        assert hashed not in report
    expected = base64.b64encode(hashlib.md5(COOKIE.encode()).digest()).decode()
    assert diagnose(node, "-s", "erlang_cookie_hash") == expected + "\n"
    assert "SECRET" not in diagnose(node, "erlang_cookie_sources")


def test_the_queues_of_a_stuck_worker_are_found_and_a_report_goes_on(make_node):
    node = make_node(workers=2).start()
    for number in range(4):
        perform(node, "declare_queue", vhost="/", name=f"q{number}")
    stuck = sorted(row["name"] for row in perform(node, "list_queues") if row["worker"] == 1)
    assert 0 < len(stuck) < 4
    assert node.ctl("-s", "list_unresponsive_queues") == ""
    with node.frozen("worker 1"):
        assert sorted(node.ctl("-s", "list_unresponsive_queues", "--queue-timeout", 2).split()) == stuck
        report = node.run("leveretctl", "report", "-t", 0.5)
    assert (report.returncode, "status on node" in report.stderr) == (69, True)
    assert "amq.topic" in report.stdout


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_peek_shows_a_message_and_leaves_it(tenant, kind):
    channel = tenant.channel()
    channel.queue_declare("q", durable=True, arguments={"x-queue-type": kind})
    channel.basic_publish("", "q", b"\xff\x00")
    properties = pika.BasicProperties(delivery_mode=2, message_id="second", headers={"try": 3})
    channel.basic_publish("", "q", ("a" + "é" * 40).encode(), properties)

    def peek(*arguments):
        return tenant.node.ctl("-p", tenant.name, "peek", "q", *arguments)

    assert json.loads(peek(2, "--formatter", "json"))["message"] == {
        "delivery_mode": 2,
        "message_id": "second",
        "header.try": 3,
        "exchange": "",
        "routing_keys": ["q"],
        "payload (max 64 bytes)": "a" + "é" * 31,
    }
    assert "/wA=" in peek(1)
    method, _, body = channel.basic_get("q")
    assert (body, method.redelivered, method.message_count) == (b"\xff\x00", False, 1)


def test_the_log_is_tailed_and_followed_through_a_rotation(make_node):
    node = make_node(workers=1).start()
    path = node.directory / "log" / f"{node.name}.log"
    with path.open("ab") as file:
        file.write(
            b"".join(b"line %d %s\n" % (number, b"x" * 100) for number in range(3000)) + b"\xff\x1b[2J\n"
        )
    lines = diagnose(node, "-q", "log_tail", "-N", 2001).splitlines()
    assert (len(lines), lines[0][:10], lines[-1]) == (2001, "line 1000 ", "\\xff\\x1b[2J")
    assert len(as_json(node, "log_tail", "-N", 10**6)) == path.read_bytes().count(b"\n")

    seen = node.directory / "seen"
    with seen.open("w") as output:
        stream = subprocess.Popen(
            [BIN / "leveret-diagnostics", "log_tail_stream"], env=node.env, stdout=output
        )
    try:
        eventually(seen.read_text)
        perform(node, "put_vhost", name="before")
        path.rename(f"{path}.1")
        perform(node, "rotate_logs")
        perform(node, "put_vhost", name="after")
        eventually(lambda: "after" in seen.read_text())
    finally:
        stream.kill()
        stream.wait()
    assert [seen.read_text().count(word) for word in ("'before'", "'after'", "line 2999")] == [1, 1, 0]


def test_certificates_are_judged_as_they_are_served(make_node, tmp_path):
    authority, file = trustme.CA(), tmp_path / "server.pem"

    def issue(days):
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days)
        leaf = authority.issue_cert("localhost", not_after=end)
        leaf.private_key_and_cert_chain_pem.write_to_path(file)
        return leaf.cert_chain_pems[0].bytes().decode()

    first = issue(10)
    node = make_node(workers=1)
    with node.config_file.open("a") as config:
        config.write(
            f"listeners.ssl.default = 127.0.0.1:{node.port + 10020}\nssl_options.certfile = {file}\n"
        )
        config.write(f"ssl_options.keyfile = {file}\nssl_options.verify = verify_none\n")
    node.start()
    assert [row["certfile"] for row in as_json(node, "certificates")] == [first]
    assert "PRIVATE KEY" not in diagnose(node, "certificates")
    diagnose(node, "check_certificate_expiration", "--within", 9, "--unit", "days")

    file.write_text("half a renewal")
    assert node.run("leveretctl", "eval", "ssl:clear_pem_cache().").returncode == 69
    done = node.run("leveret-diagnostics", "check_certificate_expiration", "--formatter", "json")
    assert done.returncode == 69
    assert json.loads(done.stderr.splitlines()[-1])["expired"][0]["port"] == node.port + 10020

    issue(90)
    assert node.ctl("eval", "ssl:clear_pem_cache().") == "ok\n"
    assert (
        diagnose(node, "-q", "check_certificate_expiration")
        == "No certificates are expiring within 4 weeks.\n"
    )


def test_logins_and_message_sizes_are_counted(make_node):
    node = make_node(workers=2).start()
    channel = node.channel()
    channel.queue_declare("q", durable=True)
    for size in (1, 100, 101, 20_000):
        channel.basic_publish("", "q", bytes(size))
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        node.connect(password="wrong")
    assert node.ctl("-s", "list_node_auth_attempt_stats") == "amqp091\t2\t1\t1\n"
    rows = [tuple(row.values()) for row in as_json(node, "message_size_stats") if row["Count"]]
    assert rows == [
        ("below 100B", 2, "50.00"),
        ("between 100B and 1KB", 1, "25.00"),
        ("between 10KB and 100KB", 1, "25.00"),
    ]


def test_the_host_is_described(shared_node):
    for offline in ([], ["--offline", "-n", "absent"]):
        assert as_json(shared_node, "resolve_hostname", "127.1", *offline)["addresses"] == ["127.0.0.1"]
    assert as_json(shared_node, "list_network_interfaces")["interfaces"]["lo"]["addr"] == "127.0.0.1"
    assert as_json(shared_node, "tls_versions") == {"versions": ["tlsv1.3", "tlsv1.2"]}
    assert set(as_json(shared_node, "cipher_suites")) < set(as_json(shared_node, "cipher_suites", "--all"))
    assert as_json(shared_node, "metadata_store_status")[0]["Raft State"] == "leader"
    assert as_json(shared_node, "memory_breakdown")["worker 0"]["bytes"] > 0


@pytest.mark.parametrize("name", ["force_gc", "observer", "erlang_version", "encode", "force_checkpoint"])
def test_a_command_with_no_meaning_here_is_refused_with_its_reason(name):
    command = (framework.commands_of(framework.CTL) | framework.commands_of(framework.DIAGNOSTICS))[name]
    result = CliRunner().invoke(command, ["word", "--any-option"])
    assert result.exit_code != 0
    assert f"Leveret has no {name}: " in result.output
