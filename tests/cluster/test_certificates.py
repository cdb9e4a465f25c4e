import os
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.cluster import cookie
from broker.cluster.certificates import Credentials
from broker.cluster.errors import ClusterError
from broker.config.environment import read_environment

COOKIE = b"ABCDEFGHIJKLMNOPQRST"


@pytest.fixture
def home(tmp_path):
    return read_environment({"HOME": str(tmp_path), "SYS_PREFIX": str(tmp_path)})


def shake_hands(client_context, server_context, host=None):
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    waiting = [
        client_context.wrap_bio(to_client, to_server, server_hostname=host),
        server_context.wrap_bio(to_server, to_client, server_side=True),
    ]
    server = waiting[1]
    while waiting:
        end = waiting.pop(0)
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            waiting.append(end)
    return server.getpeercert()


@pytest.mark.parametrize("host", ["one.example", "with_underscore", "192.0.2.7", "::1"])
def test_nodes_with_one_cookie_trust_each_other_by_host(tmp_path, host):
    client, server = (
        Credentials(COOKIE, ["other"], tmp_path / "a"),
        Credentials(COOKIE, [host], tmp_path / "b"),
    )
    client.client_context.check_hostname = True  # As etcd does.
    client.client_context.verify_flags |= ssl.VERIFY_X509_STRICT
    assert shake_hands(client.client_context, server.server_context, host)["subjectAltName"] == (
        ("DNS", "other"),
    )


def test_each_side_refuses_another_cookie(tmp_path):
    ours, theirs = (
        Credentials(COOKIE, ["a"], tmp_path / "a"),
        Credentials(COOKIE + b"!", ["b"], tmp_path / "b"),
    )
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(ours.client_context, theirs.server_context)
    theirs.client_context.verify_mode = ssl.CERT_NONE
    with pytest.raises(ssl.SSLError):
        shake_hands(theirs.client_context, ours.server_context)


def test_a_client_without_a_certificate_is_refused(tmp_path):
    ours = Credentials(COOKIE, ["a"], tmp_path)
    with pytest.raises(ssl.SSLError, match="certificate"):
        shake_hands(ssl.create_default_context(cafile=ours.ca_file), ours.server_context, "a")


def test_the_key_is_fresh_and_private(tmp_path):
    pairs = [Credentials(COOKIE, ["a"], tmp_path / name).key_file for name in "ab"]
    assert len({(tmp_path / pair).read_text().partition("PRIVATE KEY")[2] for pair in pairs}) == 2
    assert os.stat(pairs[0]).st_mode & 0o077 == 0


def test_nodes_that_share_a_home_make_one_cookie(home, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (made,) = set(pool.map(lambda _: cookie.read(home, create=True), range(8)))
    assert len(made) == 32
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [
        (".erlang.cookie", 0o400)
    ]


@pytest.mark.parametrize("text", [COOKIE, COOKIE + b"\n", b"\xef\xbb\xbf " + COOKIE + b"\r\n"])
def test_an_editor_does_not_change_the_cookie(home, tmp_path, text):
    (tmp_path / ".erlang.cookie").touch(0o600)
    (tmp_path / ".erlang.cookie").write_bytes(text)
    assert cookie.read(home) == COOKIE


def test_the_variable_beats_the_file(home, tmp_path):
    cookie.read(home, create=True)
    assert (
        cookie.read(read_environment(home.variables | {"RABBITMQ_ERLANG_COOKIE": COOKIE.decode()})) == COOKIE
    )


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        (COOKIE[1:], 0o600, "has 19 characters"),
        (COOKIE, 0o640, "chmod 400"),
        (COOKIE * 999, 0o600, "to 4096"),
    ],
    ids=["short", "readable", "long"],
)
def test_a_poor_cookie_is_refused_and_not_shown(home, tmp_path, text, mode, cause):
    (tmp_path / ".erlang.cookie").write_bytes(text)
    (tmp_path / ".erlang.cookie").chmod(mode)
    with pytest.raises(ClusterError, match=cause) as refusal:
        cookie.read(home, create=True)
    assert "BCDEF" not in str(refusal.value)


def test_a_missing_cookie_says_where_it_belongs(home):
    with pytest.raises(ClusterError, match=r"\.erlang\.cookie: No such file"):
        cookie.read(home)
