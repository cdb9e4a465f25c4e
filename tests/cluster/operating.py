"""What the membership tests do to nodes, and ask of them."""

import json

import pika

from tests.support.waiting import PATIENCE_S


def refusal(node, *arguments):
    """What a leveretctl command that must fail says."""
    done = node.run("leveretctl", *arguments)
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr
    return done.stderr


def refused_start(node):
    node.launch()
    assert node.process.wait(PATIENCE_S) != 0
    assert "Traceback" not in node.output
    return node.output


def names(*nodes):
    return sorted(node.name for node in nodes)


def membership(node):
    path = node.data_dir / "membership.json"
    return json.loads(path.read_text()) if path.exists() else None


def vhosts(node):
    return set(node.ctl("list_vhosts", "-s").split())


def store_message(node, queue):
    channel = node.channel()
    channel.queue_declare(queue, durable=True)
    channel.basic_publish("", queue, b"kept", pika.BasicProperties(delivery_mode=2))
    channel.connection.close()


def has_message(node, queue):
    """It stays in the queue."""
    channel = node.channel()
    body = channel.basic_get(queue)[2]
    channel.connection.close()
    return body == b"kept"


def listing(nodes):
    lines = [
        f"cluster_formation.classic_config.nodes.{at} = {one.name}:{one.port + 20000}\n"
        for at, one in enumerate(nodes, 1)
    ]
    for node in nodes:
        node.config_file.write_text(node.config_file.read_text() + "".join(lines))
