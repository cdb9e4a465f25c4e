import contextlib
import os
import re

import pika
import pytest

from tests.support.operations import perform
from tests.support.waiting import eventually

FORGERY = "x\n2026-01-01 00:00:00.000000+00:00 [info] <1> forged\x1b[2J\x9b\u2028"


def listen(channel, exchange, key="#"):
    channel.queue_declare("tap")
    channel.queue_bind("tap", exchange, key)


def take(channel):
    return eventually(lambda: (got := channel.basic_get("tap", auto_ack=True))[0] and got)


def test_the_firehose_copies_publishes_and_deliveries_while_it_is_on(tenant):
    channel = tenant.channel()
    listen(channel, "amq.rabbitmq.trace")
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"before")
    channel.queue_purge("q")
    perform(tenant.node, "put_vhost", name=tenant.name, tracing=True)
    channel.basic_publish("", "q", b"traced", pika.BasicProperties(headers={"a": 1}, priority=2))
    method, properties, body = take(channel)
    assert (method.routing_key, body, properties.headers["routed_queues"]) == ("publish.", b"traced", ["q"])
    assert properties.headers["properties"] == {"headers": {"a": 1}, "priority": 2}
    assert properties.headers["user"] == tenant.name
    channel.basic_consume("q", lambda *_: None, auto_ack=True)
    method, _, body = take(channel)
    assert (method.routing_key, body) == ("deliver.q", b"traced")
    perform(tenant.node, "put_vhost", name=tenant.name, tracing=False)
    channel.basic_publish("", "q", b"after")
    assert channel.basic_get("tap")[0] is None


def test_at_a_start_only_the_configured_vhosts_are_traced(make_node):
    node = make_node(workers=1, env={"RABBITMQ_SERVER_START_ARGS": '-rabbit trace_vhosts [<<"/">>]'}).start()
    perform(node, "put_vhost", name="other", tracing=True)
    assert node.restart().ctl("-s", "list_vhosts", "name", "tracing").split() == [
        "/",
        "true",
        "other",
        "false",
    ]


def test_the_log_exchange_carries_every_process_by_level(make_node):
    node = make_node(config="log.exchange = true").start()
    channel = node.channel()
    listen(channel, "amq.rabbitmq.log", "warning")
    for _ in range(3):
        node.connect()  # The next one goes to another worker.
        with pytest.raises(pika.exceptions.ProbableAuthenticationError):
            node.connect("nobody")
        assert b"user 'nobody' - invalid credentials" in take(channel)[2]
        assert b"is closed: ACCESS_REFUSED" in take(channel)[2]
    perform(node, "set_vm_memory_high_watermark", value="0")
    _, properties, body = take(channel)
    assert b"memory resource limit alarm set" in body
    assert (properties.content_type, properties.headers) == ("text/plain", {"node": node.name})


def test_a_clients_names_cannot_forge_the_log_or_a_listing(node):
    node.ctl("set_log_level", "debug")
    for login in ({"user": FORGERY}, {"vhost": FORGERY}):
        with pytest.raises(pika.exceptions.AMQPError):
            node.connect(**login)
    connection = node.connect(client_properties={"connection_name": FORGERY})
    with contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
        connection.channel().basic_get(FORGERY)
    channel = connection.channel()
    channel.queue_declare(FORGERY.replace("\n", "\t"), arguments={FORGERY: FORGERY})
    channel.basic_consume("", lambda *_: None, consumer_tag=FORGERY)
    shown = [node.log]
    for formatter in ("table", "json", "csv", "erlang", "pretty_table"):
        shown.append(node.ctl("list_consumers", "--formatter", formatter))
    shown += [node.ctl("list_connections", "client_properties"), node.ctl("export_definitions", "-")]
    for text in shown:
        assert "forged" in text
        assert text.replace("\n", "").replace("\t", "").isprintable()
        assert not re.search(r"^2026-01-01 00:00:00", text, re.MULTILINE)
    [row] = node.ctl("-s", "list_queues", "name", "arguments").splitlines()
    assert row.count("\t") == 1


def test_passwords_reach_neither_the_log_nor_the_environment(make_node):
    node = make_node(workers=1, config="default_pass = first-word\nlog.file.level = debug").start()
    output = node.ctl("add_user", "ann", "second-word") + node.ctl("environment") + node.ctl("status")
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        node.connect("ann", "third-word")
    assert "-word" not in output + node.log


def test_set_log_level_reaches_the_workers(node):
    node.ctl("set_log_level", "error")
    before = node.log
    node.connect().close()
    assert node.log == before
    node.ctl("set_log_level", "info")
    node.connect()
    assert node.log != before


def test_rotate_logs_starts_a_new_file(node):
    path = node.directory / "log" / f"{node.name}.log"
    os.rename(path, node.directory / "old.log")
    node.ctl("rotate_logs")
    assert path.exists()
    node.connect()
    assert "guest" in node.log
