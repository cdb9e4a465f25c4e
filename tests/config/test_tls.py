import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from broker.config.errors import ConfigError
from broker.config.settings import SslOptions
from broker.config.tls import server_context
from broker.config.tls_files import read_files


@pytest.fixture
def context(certificates):
    def context(**options):
        files = {"cacertfile": "ca.pem", "certfile": "server.pem", "keyfile": "server.key"} | options
        paths = {
            key: name and str(certificates.directory / name) for key, name in files.items() if "file" in key
        }
        return server_context(read_files(SslOptions(**options | paths), "ssl_options"))

    return context


def test_verify_peer_demands_a_certificate_by_default(context, certificates):
    with pytest.raises(ssl.SSLError, match="PEER_DID_NOT_RETURN_A_CERTIFICATE"):
        certificates.handshake(context(verify="verify_peer"))


def test_a_strangers_certificate_is_refused_even_when_none_is_demanded(context, certificates):
    stranger = certificates.client_context(trustme.CA().issue_cert("client"))
    with pytest.raises(ssl.SSLCertVerificationError):
        certificates.handshake(context(verify="verify_peer", fail_if_no_peer_cert=False), stranger)


def test_depth_counts_intermediate_certificates(context, certificates):
    client = certificates.client_context(certificates.authority.create_child_ca().issue_cert("client"))
    server = certificates.handshake(context(verify="verify_peer", depth=1), client)
    assert server.getpeercert()["subjectAltName"] == (("DNS", "client"),)
    with pytest.raises(ssl.SSLCertVerificationError, match="depth 0"):
        certificates.handshake(context(verify="verify_peer", depth=0), client)


def test_an_accepted_client_may_resume(context, certificates):
    client = certificates.client_context(certificates.authority.issue_cert("client"))
    server = context(verify="verify_peer", versions=("tlsv1.2",))
    first = certificates.handshake(server, client)
    second = certificates.handshake(server, client, certificates.client.session)
    assert (first.session_reused, second.session_reused) == (False, True)


def test_a_client_refused_for_depth_is_refused_again_when_it_resumes(context, certificates):
    client = certificates.client_context(certificates.authority.create_child_ca().issue_cert("client"))
    server = context(verify="verify_peer", depth=0, versions=("tlsv1.2",))
    with pytest.raises(ssl.SSLCertVerificationError) as still_referenced:
        certificates.handshake(server, client)
    with pytest.raises(ssl.SSLCertVerificationError):
        certificates.handshake(server, client, certificates.client.session)
    assert "depth" in str(still_referenced.value)


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({}, "TLSv1.3"),
        ({"versions": ("tlsv1.2", "tlsv1.1")}, "TLSv1.2"),
        ({"ciphers": ("NO-SUCH-CIPHER", "ECDHE-RSA-AES256-GCM-SHA384")}, "TLSv1.2"),
        ({"ciphers": ("TLS_AES_256_GCM_SHA384",)}, "TLSv1.3"),
    ],
)
def test_the_newest_allowed_version_is_agreed(context, certificates, options, version):
    assert certificates.handshake(context(**options)).version() == version


def test_an_encrypted_key_needs_its_password(context, certificates, tmp_path):
    key = serialization.load_pem_private_key((certificates.directory / "server.key").read_bytes(), None)
    locked = tmp_path / "locked.key"
    encryption = serialization.BestAvailableEncryption(b"right")
    locked.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    assert certificates.handshake(context(keyfile=locked, password="right")).version()
    with pytest.raises(ConfigError, match=r"is encrypted; set ssl_options\.password"):
        context(keyfile=locked)
    with pytest.raises(ConfigError, match="password: it does not open"):
        context(keyfile=locked, password="wrong")


def test_another_certificates_key_is_named(context, certificates, tmp_path):
    certificates.authority.issue_cert("other").private_key_pem.write_to_path(tmp_path / "other.key")
    with pytest.raises(ConfigError, match="is not the key of the certificate"):
        context(keyfile=tmp_path / "other.key")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"certfile": None}, "certfile: a TLS listener needs a certificate"),
        ({"keyfile": "gone"}, "keyfile: cannot read .*gone: No such file"),
        ({"certfile": "server.key"}, "certfile: .* holds no certificate"),
        ({"keyfile": "server.pem"}, "keyfile: .* holds no private key"),
        ({"cacertfile": "server.key"}, "cacertfile: .* holds no certificate"),
        ({"dhfile": "ca.pem"}, "dhfile: .* holds no usable DH"),
        ({"cacertfile": None, "verify": "verify_peer"}, "verify_peer needs ssl_options.cacertfile"),
        ({"versions": ("tlsv1.1",)}, "versions: list tlsv1.2 or tlsv1.3"),
        ({"ciphers": ("NO-SUCH-CIPHER",)}, "ciphers: OpenSSL has none"),
        ({"ciphers": ("TLS_AES_128_GCM_SHA256",), "versions": ("tlsv1.2",)}, "none of them works"),
    ],
)
def test_a_bad_option_is_named(context, options, cause):
    with pytest.raises(ConfigError, match=cause):
        context(**options)


def test_a_bad_file_is_found_at_load_with_its_line(site):
    refusal = site.refusal("management.ssl.port = 1\nmanagement.ssl.certfile = /no/such.pem")
    assert refusal.startswith("rabbitmq.conf:2: management.ssl.certfile: cannot read /no/such.pem")


def test_demanding_a_certificate_that_is_never_asked_for_is_refused(site):
    refusal = site.refusal("listeners.ssl.1 = 1\nssl_options.fail_if_no_peer_cert = true")
    assert "checks nothing without ssl_options.verify = verify_peer" in refusal
