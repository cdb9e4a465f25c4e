import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from pamqp import frame
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Confirm, Connection, Exchange, Queue
from pamqp.header import ContentHeader

from perf.nodes import make_certificate

LEVERET_PERF = str(Path(sys.executable).with_name("leveret-perf"))
REPLIES = {
    Connection.StartOk: Connection.Tune(0, 4096, 0),
    Connection.Open: Connection.OpenOk(),
    Connection.Close: Connection.CloseOk(),
    Channel.Open: Channel.OpenOk(),
    Exchange.Declare: Exchange.DeclareOk(),
    Queue.Declare: Queue.DeclareOk("queue", 0, 0),
    Queue.Bind: Queue.BindOk(),
    Basic.Qos: Basic.QosOk(),
    Basic.Consume: Basic.ConsumeOk("consumer"),
    Confirm.Select: Confirm.SelectOk(),
}


class Relay(socketserver.ThreadingTCPServer):
    """Passes every message to the last consumer, and misbehaves as a test tells it to."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Session)
        self.uri = f"amqp://127.0.0.1:{self.server_address[1]}"
        self.tls = self.consumer = None
        self.methods, self.properties, self.bodies = [], [], []
        self.deliveries = 0
        self.frame_size = 4000
        # Each gets a message's number, from 1.
        self.bodies_for = lambda number: [self.bodies[number - 1]]
        self.confirms_for = lambda number: [Basic.Ack(number)]
        self.write = lambda stream, data: stream.sendall(data)

    def use_tls(self, directory):
        certificate, key = make_certificate(directory)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate, key)
        self.uri = self.uri.replace("amqp", "amqps")
        return certificate

    def get_request(self):
        stream, address = super().get_request()
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return self.tls.wrap_socket(stream, server_side=True) if self.tls else stream, address

    def seen(self, kind):
        return [method for method in self.methods if isinstance(method, kind)]

    def deliver(self, properties, body):
        self.deliveries += 1
        frames = [
            Basic.Deliver("consumer", self.deliveries, False, "", ""),
            ContentHeader(0, len(body), properties),
        ]
        frames += [
            ContentBody(body[at : at + self.frame_size]) for at in range(0, len(body), self.frame_size)
        ]
        self.write(self.consumer, b"".join(frame.marshal(each, 1) for each in frames))


class Session(socketserver.StreamRequestHandler):
    def handle(self):
        relay, confirming = self.server, False
        with suppress(EOFError, OSError):
            self.rfile.read(8)
            self.send(Connection.Start(server_properties={"product": "Relay"}))
            while True:
                relay.methods.append(method := self.receive())
                confirming |= isinstance(method, Confirm.Select)
                if isinstance(method, Basic.Consume):
                    relay.consumer = self.request
                if isinstance(method, Basic.Publish):
                    self.pass_on(confirming)
                elif type(method) in REPLIES:
                    self.send(REPLIES[type(method)])

    def pass_on(self, confirming):
        relay, header, body = self.server, self.receive(), b""
        while len(body) < header.body_size:
            body += self.receive().value
        relay.properties.append(header.properties)
        relay.bodies.append(body)
        for each in relay.bodies_for(len(relay.bodies)) if relay.consumer else []:
            relay.deliver(header.properties, each)
        for confirm in relay.confirms_for(len(relay.bodies)) if confirming else []:
            self.send(confirm)

    def send(self, method):
        self.request.sendall(frame.marshal(method, 0 if method.name.startswith("Connection") else 1))

    def receive(self):
        if len(prefix := self.rfile.read(7)) < 7:
            raise EOFError
        return frame.unmarshal(prefix + self.rfile.read(int.from_bytes(prefix[3:]) + 1))[2]


@pytest.fixture
def relay():
    with Relay() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def start_perf():
    started = []

    def start(*arguments):
        command = [LEVERET_PERF, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture
def perf(start_perf):
    def run(*arguments):
        process = start_perf(*arguments)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run
