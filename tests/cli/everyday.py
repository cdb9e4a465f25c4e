"""Runs the commands of everyday.txt, and writes down what they did in that file's form."""

import json
import shlex
import subprocess
from pathlib import Path

import pika

SCRIPT = Path(__file__).with_name("everyday.txt")


def connect_clients(port):
    """One connection, which holds two of the five messages in `orders` unacknowledged."""
    login = pika.PlainCredentials("ann", "second")
    connection = pika.BlockingConnection(
        pika.ConnectionParameters("127.0.0.1", port, "shop", login, heartbeat=0)
    )
    channel = connection.channel()
    channel.confirm_delivery()
    channel.exchange_declare("sales", "topic", durable=True)
    channel.queue_declare("orders", durable=True, arguments={"x-max-length": 9, "x-queue-type": "classic"})
    channel.queue_declare("spare", durable=True, arguments={"x-queue-type": "classic"})
    channel.queue_bind("orders", "sales", "order.*")
    for _ in range(5):
        channel.basic_publish("sales", "order.new", b"body")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("orders", lambda *_: None, consumer_tag="till")
    channel.queue_declare("orders", passive=True)
    return connection


def fill_quorum_queue(port):
    with pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("jobs", durable=True, arguments={"x-queue-type": "quorum"})
        channel.basic_publish("", "jobs", b"body")


def parsed(output, command):
    """Rows come in no promised order, and neither do the keys of JSON."""
    if "--formatter json" not in command:
        return sorted(line.replace("\t", " | ") for line in output.splitlines() if line)
    value = json.loads(output)
    rows = value if isinstance(value, list) else [value]
    return sorted(json.dumps(row, sort_keys=True, ensure_ascii=False) for row in rows)


def transcript(port, environment):
    lines, clients = [], []
    for line in SCRIPT.read_text().splitlines():
        if line.startswith("  "):
            continue
        lines.append(line)
        if line == "! clients connect":
            clients.append(connect_clients(port))
        elif line == "! a quorum queue gets a message":
            fill_quorum_queue(port)
        elif line[:2] in ("$ ", "? "):
            done = subprocess.run(
                shlex.split(line[2:]), env=environment, input="", capture_output=True, text=True, timeout=100
            )
            if done.returncode:
                lines.append(f"  exit {done.returncode}" + ("" if done.stderr else ", with no message"))
            elif line[0] == "$":
                output = done.stdout.replace(environment["RABBITMQ_NODENAME"], "NODE")
                lines += [f"  > {row}".rstrip() for row in parsed(output, line)]
    return "\n".join(lines) + "\n"
