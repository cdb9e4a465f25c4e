"""Changed TLS files on every listener, and the trust store."""

import socket
import ssl
from datetime import UTC, datetime, timedelta

import httpx
import pika
import pytest
import trustme
from pika.exceptions import AMQPConnectionError

from broker.calls.operations import Failed
from tests.support.operations import perform
from tests.support.waiting import PATIENCE_S, eventually

HTTP_PLUGINS = "rabbitmq_management,rabbitmq_prometheus"
SHIFTS = (0, 10000, 10020)


def der(pem):
    return ssl.PEM_cert_to_DER_cert(pem.bytes().decode())


class Site:
    """A node whose three listeners all use the files server.pem, server.key and ca.pem."""

    def __init__(self, make_node, directory, config="", plugins=HTTP_PLUGINS, verify="verify_peer"):
        self.directory, self.authority = directory, trustme.CA()
        self.client = self.authority.issue_cert("client")
        self.trust(self.authority)
        self.first = self.renew()
        self.node = make_node(workers=2, plugins=plugins)
        port = self.node.port
        lines = [
            "listeners.tcp = none",
            f"listeners.ssl.1 = 127.0.0.1:{port}",
            "collect_statistics_interval = 200",
        ]
        for section, shift in zip(("ssl_options", "management.ssl", "prometheus.ssl"), SHIFTS, strict=True):
            options = {"certfile": "server.pem", "keyfile": "server.key", "cacertfile": "ca.pem"}
            lines += [f"{section}.{key} = {directory / name}" for key, name in options.items()]
            lines += [f"{section}.verify = {verify}"]
            lines += [f"{section}.ip = 127.0.0.1", f"{section}.port = {port + shift}"] if shift else []
        with self.node.config_file.open("a") as file:
            file.write("\n".join([*lines, config, ""]))
        self.node.start()

    def trust(self, *authorities):
        (self.directory / "ca.pem").write_bytes(b"".join(one.cert_pem.bytes() for one in authorities))

    def renew(self, *, with_key=True, **dates):
        issued = self.authority.issue_cert("localhost", "127.0.0.1", common_name="mq", **dates)
        issued.cert_chain_pems[0].write_to_path(self.directory / "server.pem")
        if with_key:
            issued.private_key_pem.write_to_path(self.directory / "server.key")
        return der(issued.cert_chain_pems[0])

    def context(self, identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if identity:
            identity.configure_cert(context)
        return context

    def served(self, shifts=SHIFTS):
        """Several connections are open at once, so that each worker gets one."""
        context, streams = self.context(self.client), []
        for shift in shifts * 3:
            plain = socket.create_connection(("127.0.0.1", self.node.port + shift), PATIENCE_S)
            streams.append(context.wrap_socket(plain, server_hostname="localhost"))
        found = {stream.getpeercert(binary_form=True) for stream in streams}
        for stream in streams:
            stream.close()
        return found

    def connect(self, identity):
        return self.node.connect(ssl_options=pika.SSLOptions(self.context(identity), "localhost"))

    def lets_in(self, identity):
        try:
            return self.connect(identity).is_open
        except (AMQPConnectionError, OSError):
            return False

    def get(self, path, identity=None, shift=10000):
        options = {"verify": self.context(identity or self.client), "trust_env": False, "timeout": PATIENCE_S}
        return httpx.get(
            f"https://127.0.0.1:{self.node.port + shift}{path}", auth=("guest", "guest"), **options
        )

    def findings(self):
        return {one["kind"]: one for one in self.get("/api/findings").raise_for_status().json()}


def test_a_renewed_certificate_is_served_everywhere_unasked_and_connections_stay(make_node, tmp_path):
    site = Site(make_node, tmp_path)
    channel = site.connect(site.client).channel()
    assert site.served() == {site.first}
    renewed = site.renew()
    eventually(lambda: site.served() == {renewed}, 60)
    assert channel.queue_declare("still-open").method.queue == "still-open"
    rows = perform(site.node, "list_certificates")
    assert sorted(row["protocol"] for row in rows) == ["amqp/ssl", "https", "https/prometheus"]
    assert {ssl.PEM_cert_to_DER_cert(row["certificates"][0]["pem"]) for row in rows} == {renewed}


def test_a_removed_authority_is_no_longer_trusted(make_node, tmp_path):
    site, other = Site(make_node, tmp_path), trustme.CA()
    partner = other.issue_cert("partner")
    site.trust(site.authority, other)
    perform(site.node, "reload_certificates")
    assert site.lets_in(partner) and site.get("/metrics", partner, 10020).is_success
    site.trust(site.authority)
    perform(site.node, "reload_certificates")
    assert not any(site.lets_in(partner) for _ in range(3))
    for shift in SHIFTS[1:]:
        with pytest.raises(httpx.TransportError):
            site.get("/", partner, shift)
    assert site.lets_in(site.client)


def test_files_that_do_not_load_leave_the_old_ones_even_for_a_restarted_process(make_node, tmp_path):
    site = Site(make_node, tmp_path)
    site.renew(with_key=False)
    with pytest.raises(Failed, match=r"server\.key is not the key of the certificate"):
        perform(site.node, "reload_certificates")
    site.node.kill_children("worker 0", "management")
    assert site.served() == {site.first}
    assert all("is not the key" in row["problem"] for row in perform(site.node, "list_certificates"))
    (tmp_path / "server.pem").unlink()
    with pytest.raises(Failed, match="No such file"):
        perform(site.node, "reload_certificates")
    assert site.served() == {site.first}
    renewed = site.renew()
    perform(site.node, "reload_certificates")
    eventually(lambda: site.served() == {renewed})
    assert [row["problem"] for row in perform(site.node, "list_certificates")] == [None] * 3


def test_a_plugin_that_is_enabled_later_has_its_files_watched_too(make_node, tmp_path):
    site = Site(make_node, tmp_path, plugins="")
    assert site.node.run("leveret-plugins", "enable", "rabbitmq_prometheus").returncode == 0
    assert site.served((10020,)) == {site.first}
    renewed = site.renew()
    perform(site.node, "reload_certificates")
    assert site.served((0, 10020)) == {renewed}


@pytest.mark.parametrize("reuse", [True, False])
def test_sessions_are_resumed_unless_that_is_turned_off(make_node, tmp_path, reuse):
    site = Site(make_node, tmp_path, f"workers = 1\nssl_options.reuse_sessions = {reuse}", plugins="")
    context = site.context(site.client)
    context.maximum_version = ssl.TLSVersion.TLSv1_2

    def connect(session=None):
        plain = socket.create_connection(("127.0.0.1", site.node.port), PATIENCE_S)
        return context.wrap_socket(plain, server_hostname="localhost", session=session)

    with connect() as first, connect(first.session) as second:
        assert second.session_reused == reuse


def test_the_trust_store_demands_a_certificate_that_is_listed_or_signed(make_node, tmp_path):
    store, unknown = tmp_path / "whitelist", trustme.CA()
    site = Site(
        make_node, tmp_path, f"trust_store.directory = {store}", "rabbitmq_trust_store", "verify_none"
    )
    listed, sibling = unknown.issue_cert("listed"), unknown.issue_cert("sibling")
    assert [site.lets_in(one) for one in (None, listed, site.client)] == [False, False, True]
    store.mkdir()
    (store / "README").write_text("not a certificate")
    listed.cert_chain_pems[0].write_to_path(store / "listed.pem")
    # One that signed itself, as `openssl req -x509` makes them, could sign others too.
    own = trustme.CA()
    (store / "own.pem").write_text(own.cert_pem.bytes().decode(), "utf-8-sig", newline="\r\n")
    self_signed = trustme.LeafCert(own.private_key_pem.bytes(), own.cert_pem.bytes(), [])
    perform(site.node, "reload_certificates")
    with_its_root = trustme.LeafCert(
        listed.private_key_pem.bytes(), listed.cert_chain_pems[0].bytes(), [unknown.cert_pem.bytes()]
    )
    assert [site.lets_in(one) for one in (listed, with_its_root, self_signed, site.client)] == [True] * 4
    assert f"no certificate in PEM format: {store}/README" in site.node.log
    assert [site.lets_in(one) for one in (None, sibling, own.issue_cert("friend"))] == [False] * 3
    (store / "listed.pem").unlink()
    perform(site.node, "reload_certificates")
    assert not site.lets_in(listed)


def test_the_trust_store_holds_as_soon_as_it_is_enabled(make_node, tmp_path):
    site = Site(make_node, tmp_path, plugins="", verify="verify_none")
    assert site.lets_in(None)
    assert site.node.run("leveret-plugins", "enable", "rabbitmq_trust_store").returncode == 0
    assert not site.lets_in(None) and site.lets_in(site.client)


def test_checks_and_findings_judge_what_is_served(make_node, tmp_path):
    def is_green():
        by_http = site.get("/api/health/checks/certificate-expiration/1/weeks").is_success
        check = site.node.run(
            "leveret-diagnostics", "check_certificate_expiration", "--unit", "weeks", "--within", 1
        )
        assert by_http == (check.returncode == 0), check.stdout + check.stderr
        return by_http

    site, now = Site(make_node, tmp_path), datetime.now(UTC)
    assert is_green() and not site.findings()
    site.renew(not_before=now - timedelta(days=87), not_after=now + timedelta(days=3))
    perform(site.node, "reload_certificates")
    site.renew(with_key=False)
    found = eventually(lambda: len(found := site.findings()) == 2 and found, 60)
    assert "expires in 3 days" in found["certificate_expiry"]["summary"]
    assert "is not the key" in found["tls_files"]["summary"]
    assert not is_green()
    site.renew()
    assert site.node.ctl("eval", "ssl:clear_pem_cache().").strip() == "ok"
    assert is_green()
    eventually(lambda: not site.findings())
