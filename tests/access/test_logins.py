import contextlib
import socket
import ssl
import struct
import threading
from datetime import datetime

import pika
import pytest
import trustme
from pika.exceptions import AMQPConnectionError, ProbableAuthenticationError

from tests.support.operations import perform
from tests.support.waiting import eventually

# Only ever named in a PROXY header.
FAR = "192.0.2.7"
V1 = f"PROXY TCP4 {FAR} 192.0.2.1 4711 5672\r\n".encode()
V2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11" + struct.pack(
    ">H4s4sHH", 12, socket.inet_aton(FAR), bytes([192, 0, 2, 1]), 4711, 5672
)


@contextlib.contextmanager
def proxy(port, header):
    """The port of a relay for one connection, which sends the header first."""

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        # Also after a reset: closing tells the peer nothing while the other thread still reads.
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def relay():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
            server.sendall(header)
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()[1]


def connect(port, user="guest", password="guest", **options):
    options.setdefault("credentials", pika.PlainCredentials(user, password))
    return pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port, **options))


def add_user(node, name, password=""):
    perform(node, "put_user", name=name, password=password)
    perform(node, "set_permissions", vhost="/", user=name, configure=".*", write=".*", read=".*")


def test_a_changed_or_cleared_password_stops_working(tenant):
    perform(tenant.node, "put_user", name=tenant.name, password="new")
    with pytest.raises(ProbableAuthenticationError):
        tenant.connect()
    assert tenant.node.connect(tenant.name, "new", tenant.name).is_open
    perform(tenant.node, "put_user", name=tenant.name, password="")
    for password in ("new", ""):
        with pytest.raises(ProbableAuthenticationError):
            tenant.node.connect(tenant.name, password, tenant.name)


def test_behind_a_proxy_guest_is_refused_and_others_show_their_own_address(make_node):
    node = make_node(workers=1, config="proxy_protocol = true").start()
    add_user(node, "remote", "secret")
    for header in (V1, V2):
        with proxy(node.port, header) as port, pytest.raises(ProbableAuthenticationError):
            connect(port)
        with proxy(node.port, header) as port, connect(port, "remote", "secret"):
            rows = [row for row in perform(node, "list_connections") if row["state"] == "running"]
            assert [(row["peer_host"], row["peer_port"]) for row in rows] == [(FAR, 4711)]
    assert "user 'guest' can only connect via localhost" in node.log
    with proxy(node.port, b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n") as port, connect(port) as local:
        assert local.is_open


def test_a_missing_or_malformed_proxy_header_lets_nobody_in(make_node):
    node = make_node(workers=1, config="proxy_protocol = true").start()
    for header in (
        b"",
        b"PROXY TCP4 nonsense\r\n",
        b"PROXY " + b"x" * 200,
        b"PROXY TCP4 127.0.0.1 127.0.0.1 99999999999999999999999 2\r\n",
    ):
        with proxy(node.port, header) as port, pytest.raises(AMQPConnectionError):
            connect(port)
    assert node.log.count("this is no PROXY header") == 4


def test_loopback_users_can_be_chosen(make_node):
    config = "proxy_protocol = true\nloopback_users.guest = false\nloopback_users.homely = true"
    node = make_node(workers=1, config=config).start()
    add_user(node, "homely", "secret")
    with proxy(node.port, V1) as port, connect(port) as guest:
        assert guest.is_open
    with proxy(node.port, V1) as port, pytest.raises(ProbableAuthenticationError):
        connect(port, "homely", "secret")


def test_reverse_dns_lookups_show_peers_by_name(make_node):
    node = make_node(workers=1, config="reverse_dns_lookups = true").start()
    node.connect()
    assert node.ctl("-s", "list_connections", "peer_host").strip() == socket.gethostbyaddr("127.0.0.1")[0]


class Secured:
    def __init__(self, make_node, directory, config):
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(directory / "ca.pem")
        self.authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
            directory / "server.pem"
        )
        self.node = make_node(workers=2)
        with self.node.config_file.open("a") as file:
            file.write(
                f"listeners.tcp = none\nlisteners.ssl.default = 127.0.0.1:{self.node.port}\n"
                f"ssl_options.cacertfile = {directory}/ca.pem\nssl_options.verify = verify_peer\n"
                f"ssl_options.certfile = {directory}/server.pem\n"
                f"ssl_options.keyfile = {directory}/server.pem\n"
                f"auth_mechanisms.1 = EXTERNAL\nauth_mechanisms.2 = PLAIN\n{config}\n"
            )
        self.node.start()
        self.identity = self.authority.issue_cert(
            "till.example", common_name="till", organization_name="Shop, Inc", organization_unit_name="Sales"
        )

    def connect(self, identity=None, port=None, **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if identity:
            identity.configure_cert(context)
        return connect(port or self.node.port, ssl_options=pika.SSLOptions(context, "localhost"), **options)


EXTERNAL = {"credentials": pika.credentials.ExternalCredentials()}
SUBJECT = r"CN=till,OU=Sales,O=Shop\, Inc"


@pytest.mark.parametrize(
    ("config", "user"),
    [
        ("", SUBJECT),
        ("ssl_cert_login_from = common_name", "till"),
        ("ssl_cert_login_from = subject_alternative_name\nssl_cert_login_san_type = dns", "till.example"),
    ],
)
def test_a_certificate_logs_its_user_in_and_messages_pass(make_node, tmp_path, config, user):
    secured = Secured(make_node, tmp_path, config)
    with pytest.raises(ProbableAuthenticationError):
        secured.connect(secured.identity, **EXTERNAL)
    add_user(secured.node, user)
    with secured.connect(secured.identity, **EXTERNAL) as connection:
        channel, body = connection.channel(), bytes(range(256)) * 8000
        channel.queue_declare("q")
        channel.basic_publish("", "q", body)
        assert channel.basic_get("q")[2] == body
        [row] = [row for row in perform(secured.node, "list_connections") if row["user"]]
    assert (row["user"], row["auth_mechanism"], row["peer_cert_subject"]) == (user, "EXTERNAL", SUBJECT)
    assert row["ssl_protocol"] == "tlsv1.3"


def test_a_strangers_certificate_none_and_plain_amqp_are_refused(make_node, tmp_path):
    secured = Secured(make_node, tmp_path, "ssl_cert_login_from = common_name")
    add_user(secured.node, "till")
    for identity in (trustme.CA().issue_cert("till.example", common_name="till"), None):
        with pytest.raises((AMQPConnectionError, ssl.SSLError)):
            secured.connect(identity, **EXTERNAL)
    with pytest.raises(AMQPConnectionError):
        connect(secured.node.port)
    assert eventually(lambda: secured.node.log.count("TLS failed") == 3)


def test_without_a_certificate_a_password_works_and_external_does_not(make_node, tmp_path):
    secured = Secured(make_node, tmp_path, "ssl_options.fail_if_no_peer_cert = false\nproxy_protocol = true")
    add_user(secured.node, "remote", "secret")
    with proxy(secured.node.port, V2) as port, pytest.raises(ProbableAuthenticationError):
        secured.connect(port=port, **EXTERNAL)
    with (
        proxy(secured.node.port, V2) as port,
        secured.connect(port=port, user="remote", password="secret") as opened,
    ):
        assert opened.channel().is_open


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ("", ["any", "aead"]),
        ("ssl_options.versions.1 = tlsv1.2", ["ecdhe_ecdsa", "aead"]),
        (
            "ssl_options.versions.1 = tlsv1.2\nssl_options.ciphers.1 = ECDHE-ECDSA-AES128-SHA256",
            ["ecdhe_ecdsa", "sha256"],
        ),
    ],
)
def test_a_listing_has_the_suites_parts_and_the_certificates_dates(make_node, tmp_path, config, shown):
    secured = Secured(make_node, tmp_path, config)
    dates = {"not_before": datetime(2020, 2, 3, 4, 5, 6), "not_after": datetime(2120, 1, 1)}
    with secured.connect(secured.authority.issue_cert("till.example", **dates)):
        listed = secured.node.ctl(
            "-s", "list_connections", "ssl_key_exchange", "ssl_hash", "peer_cert_validity"
        )
    assert listed.split("\t") == [*shown, "2020-02-03T04:05:06Z - 2120-01-01T00:00:00Z\n"]
