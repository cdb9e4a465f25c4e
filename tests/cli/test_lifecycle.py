import json
import os
import signal
import socket
import struct

import pika
import psutil
import pytest
from pika.exceptions import AMQPConnectionError, ConnectionClosedByBroker

from broker.amqp.errors import PreconditionFailed, Unimplemented
from broker.config.environment import control_socket_path
from tests.support.operations import perform
from tests.support.waiting import PATIENCE_S, eventually


def store_a_message(node):
    channel = node.channel()
    channel.queue_declare("q", durable=True)
    channel.basic_publish("", "q", b"", properties=pika.BasicProperties(delivery_mode=2))
    return channel


def test_stop_returns_once_the_node_has_gone(node):
    node.ctl("stop")
    assert node.process.poll() == 0
    assert not os.path.exists(control_socket_path(node.name))
    assert node.run("leveretctl", "stop").returncode == 69
    node.ctl("stop", "--idempotent")


def test_a_second_node_of_the_same_name_is_refused_in_one_line(node, make_node):
    twin = make_node(env={"RABBITMQ_NODENAME": node.name}).launch()
    assert twin.process.wait() == 1
    [line] = twin.output.splitlines()
    assert f"a node named {node.name} is already running" in line
    assert perform(node, "ping")["pid"] == node.process.pid


def test_the_socket_of_a_killed_node_needs_no_clean_up(node):
    node.kill()
    assert node.run("leveretctl", "ping").returncode == 69
    assert "Ping succeeded" in node.start().ctl("ping")


def test_the_socket_and_the_data_are_the_owners_alone(node):
    path = control_socket_path(node.name)
    for private in (path, os.path.dirname(path), node.data_dir, *node.data_dir.rglob("*")):
        assert os.stat(private).st_mode & 0o077 == 0, private


def test_bad_requests_on_the_control_socket_harm_nothing(shared_node):
    for data, answer in (
        (b"\xff" * 4, b"larger than"),
        (struct.pack("=I", 2) + b"no", b"malformed"),
        (b"\1", b""),
    ):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(control_socket_path(shared_node.name))
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert answer in connection.makefile("rb").read()
    with pytest.raises(Unimplemented):
        perform(shared_node, "no_such_operation")
    with pytest.raises(PreconditionFailed, match="vhost"):
        perform(shared_node, "list_queues", vhost=7)


def test_stop_app_closes_clients_and_start_app_reads_the_configuration_again(node):
    connection = store_a_message(node).connection
    node.ctl("stop_app")
    with pytest.raises(ConnectionClosedByBroker, match="320"):
        eventually(lambda: connection.process_data_events(0.01))
    with pytest.raises(AMQPConnectionError):
        node.connect()
    assert node.children() == {}
    node.config_file.write_text("workers = 1\nchannel_max = 7\n")
    node.ctl("start_app")
    assert node.connect()._impl.params.channel_max == 7
    assert node.ctl("-s", "list_queues") == "q\t1\n"


def test_a_failed_start_app_leaves_the_node_ready_to_try_again(node, tmp_path):
    node.ctl("stop_app")
    (tmp_path / "bad.json").write_text('{"queues": [{"name": "q", "vhost": "absent"}]}')
    for config, cause in (
        ("hartbeat = 1", "did you mean"),
        (f"load_definitions = {tmp_path}/bad.json", "absent"),
    ):
        node.config_file.write_text(config)
        done = node.run("leveretctl", "start_app")
        assert (done.returncode, cause in done.stderr) == (69, True), done.stderr
    node.config_file.write_text("workers = 1")
    with socket.create_server(("127.0.0.1", node.port)):
        assert "Address already in use" in node.run("leveretctl", "start_app").stderr
    node.ctl("start_app")
    assert node.connect().is_open


def test_reset_erases_messages_and_definitions(node):
    store_a_message(node)
    node.ctl("add_user", "ann", "secret")
    for command in ("stop_app", "reset", "start_app"):
        node.ctl(command)
    assert node.ctl("-s", "list_users") == "guest\t[administrator]\n"
    assert node.channel().queue_declare("q", durable=True).method.message_count == 0


def test_a_detached_node_is_found_through_its_pid_file(make_node, tmp_path):
    node = make_node(workers=1, env={"RABBITMQ_PID_FILE": str(pid_file := tmp_path / "node.pid")})
    assert node.run("leveret-server", "-detached", "start").returncode == 0
    process = psutil.Process(int(eventually(lambda: pid_file.exists() and pid_file.read_text())))
    try:
        node.ctl("wait", pid_file)
        assert node.connect().is_open
        assert os.getsid(process.pid) == process.pid
        second = node.run("leveret-server", "-detached")
        assert (second.returncode, "in use by another node" in second.stderr) == (1, True)
        node.ctl("shutdown")
        assert not pid_file.exists()
    finally:
        if process.is_running():
            process.kill()
    assert node.run("leveretctl", "wait", "--pid", process.pid).returncode == 69


def test_systemd_is_told_when_the_node_is_ready_and_when_it_stops(make_node, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(PATIENCE_S)
        node = make_node(workers=1, env={"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode()}).launch()
        assert systemd.recv(100) == b"READY=1"
        assert node.connect().is_open
        node.stop()
        assert systemd.recv(100) == b"STOPPING=1"


def test_a_node_that_does_not_answer_times_out(node):
    node.process.send_signal(signal.SIGSTOP)
    assert node.run("leveret-diagnostics", "ping", "-t", "0.1").returncode == 75


def test_limits_change_at_once_and_show_in_the_settings(node):
    node.ctl("set_disk_free_limit", "mem_relative", "1000")
    node.ctl("set_vm_memory_high_watermark", "absolute", "1GB")
    status = json.loads(node.ctl("status", "--formatter", "json"))
    assert status["vm_memory_high_watermark_limit"] == 10**9
    assert [alarm["resource"] for alarm in status["alarms"]] == ["disk"]
    assert "{vm_memory_high_watermark,{absolute,1000000000}}" in node.ctl("environment")


def test_waiting_in_vain_names_the_pid_file(make_node, tmp_path):
    done = make_node().run("leveretctl", "wait", "-t", "0.1", tmp_path / "none.pid")
    assert (done.returncode, f"no node has written {tmp_path}/none.pid" in done.stderr) == (75, True)
