"""Sends requests.txt to one broker, and notes its answers with its own names and ports taken out."""

import json
import re
import ssl
from pathlib import Path
from urllib.parse import quote

import httpx
import pika
import trustme

from tests.support.waiting import PATIENCE_S, eventually

CONFIG = """collect_statistics_interval = 500
consumer_timeout = 1800000
node_tags.rack = 7
cluster_tags.region = north
management.tcp.ip = 127.0.0.1
listeners.ssl.default = 127.0.0.1:{tls_port}
ssl_options.cacertfile = {folder}/ca.pem
ssl_options.certfile = {folder}/certificate.pem
ssl_options.keyfile = {folder}/key.pem
ssl_options.verify = verify_none
ssl_options.fail_if_no_peer_cert = false
"""
PLUGINS = "rabbitmq_management"
HEADERS = ("location", "content-disposition", "allow", "www-authenticate")
DIGEST = re.compile(r"\bk~[\w-]+")  # Of a binding's arguments, in its properties_key.
LINE = re.compile(r"(?:(\w+): )?([A-Z]+) (\S+) ?(.*)")


class Player:
    def __init__(self, node):
        self.node, self.answers = node, {}
        self.tls_port = node.port + 10020  # Where the metrics would be.
        self.names = {"{node}": node.name, "{port}": str(node.port)}
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{node.port + 10000}/api/", trust_env=False, timeout=PATIENCE_S
        )

    def _start(self):
        authority, folder = trustme.CA(), self.node.directory
        authority.cert_pem.write_to_path(folder / "ca.pem")
        issued = authority.issue_cert("127.0.0.1", common_name="player")
        issued.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
        issued.private_key_pem.write_to_path(folder / "key.pem")
        self.tls = ssl.create_default_context(cafile=folder / "ca.pem")
        with self.node.config_file.open("a") as file:
            file.write(CONFIG.format(folder=folder, tls_port=self.tls_port))
        self.node.start()

    def play(self):
        """Starts the node. The answers are by request, with a number after one that is repeated."""
        self._start()
        with self.http:
            for line in Path(__file__).with_name("requests.txt").read_text().splitlines():
                if line.startswith("["):
                    getattr(self, f"_before_{line.strip('[]')}", lambda: None)()
                elif line and not line.startswith("#"):
                    repeats = sum(known.partition(" #")[0] == line for known in self.answers)
                    label = f"{line} #{repeats + 1}" if repeats else line
                    self.answers[label] = self._noted(self._send(line))
        return self.answers

    def _send(self, line):
        user, method, path, body = LINE.fullmatch(line).groups()
        for placeholder, name in self.names.items():
            path, body = path.replace(placeholder, quote(name)), body.replace(placeholder, name)
        auth = {None: ("guest", "guest"), "anonymous": None}.get(user, (user, "secret"))
        headers = {"content-type": "application/json"}
        return self.http.request(method, path, content=body, auth=auth, headers=headers)

    def _noted(self, response):
        text = DIGEST.sub("k~", response.text)
        for placeholder in self.names.keys() - {"{port}"}:
            text = text.replace(self.names[placeholder], placeholder)
        headers = {name: response.headers[name] for name in HEADERS if name in response.headers}
        if response.request.method != "OPTIONS" and response.status_code != 405:
            headers.pop("allow", None)
        is_json = text and response.headers["content-type"].startswith("application/json")
        return {
            "status": f"{response.status_code} {response.reason_phrase}",
            "headers": {name: DIGEST.sub("k~", value) for name, value in headers.items()},
            "body": json.loads(text) if is_json else text and "text",
        }

    def _wait_for(self, path, check):
        """RabbitMQ's figures trail the facts, and each list has a cache of its own."""
        eventually(lambda: check(self._send(f"GET {path}").json()), 4 * PATIENCE_S)

    def _before_statistics(self):
        options = {"ssl_options": pika.SSLOptions(self.tls, "127.0.0.1"), "heartbeat": 0}
        self.connection = pika.BlockingConnection(
            pika.ConnectionParameters("127.0.0.1", self.tls_port, "v", **options)
        )
        channel = self.connection.channel()
        channel.confirm_delivery()
        channel.basic_qos(prefetch_count=1)
        channel.queue_declare("mine", exclusive=True)
        channel.queue_declare("busy", durable=True)
        channel.exchange_declare("used", "fanout")
        channel.queue_bind("busy", "used")
        properties = pika.BasicProperties(delivery_mode=2, timestamp=7)
        for exchange, key in [("used", "")] * 4 + [("", "quorum")] * 2:
            channel.basic_publish(exchange, key, b"body", properties)
        for queue in ("busy", "quorum"):
            channel.basic_ack(channel.basic_get(queue)[0].delivery_tag)
        for queue in ("busy", "single", "mine"):
            channel.basic_consume(queue, print, exclusive=queue == "mine", consumer_tag=f"of {queue}")
        self._wait_for("connections", lambda rows: [row.get("channels") for row in rows] == [1])
        self.names["{connection}"] = self._send("GET connections").json()[0]["name"]
        self._wait_for("consumers", lambda rows: len(rows) == 3)
        self._wait_for("channels", lambda rows: [row.get("messages_unacknowledged") for row in rows] == [1])
        for path in ("queues", "queues/v", "queues/detailed"):
            self._wait_for(path, lambda rows: sum(row.get("messages", 99) for row in rows) == 5)
            self._wait_for(path, lambda rows: sum(row.get("consumers", 99) for row in rows) == 3)
        self._wait_for("vhosts/v", lambda row: row.get("messages") == 5)
        self._wait_for("overview", lambda row: row["queue_totals"].get("messages") == 5)
        self._wait_for("nodes", lambda rows: "mem_used" in rows[0])

    def _before_alarm(self):
        self.node.ctl("set_disk_free_limit", 2**60)
        eventually(lambda: self._send("GET health/checks/alarms").is_error)
