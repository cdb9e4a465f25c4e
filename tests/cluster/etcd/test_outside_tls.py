"""An outside etcd with certificates as the plainest openssl commands make them."""

import ssl
import subprocess

import pytest
import trio

from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.membership.local_member import _outside_context
from broker.config.settings import Cluster
from tests.cluster.outside_etcd import OutsideEtcd

KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
COMMANDS = [
    f"req -x509 {KEY} -subj /CN=ca -keyout ca.key -out ca.pem",
    f"req -x509 {KEY} -subj /CN=ca -keyout other.key -out other.pem",
    f"req {KEY} -subj /CN=etcd -keyout etcd.key -out etcd.csr",
    "x509 -req -in etcd.csr -CA ca.pem -CAkey ca.key -set_serial 2 -extfile names -out etcd.pem",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, etcd_binary):
    folder = tmp_path_factory.mktemp("tls")
    (folder / "names").write_text("subjectAltName = IP:127.0.0.1\n")
    for command in COMMANDS:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(folder / "ca.pem")
    flags = [f"--cert-file={folder}/etcd.pem", f"--key-file={folder}/etcd.key"]
    with OutsideEtcd(folder, flags=flags, tls=trusting) as running:
        yield running


@pytest.fixture(autouse=True)
def defaults_of_python_3_13(monkeypatch):
    create = ssl.create_default_context

    def create_strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


def list_members(url, authority):
    client = Etcd([url], _outside_context(Cluster(etcd_cacertfile=str(authority))))

    async def ask():
        try:
            return [member.name for member in await client.members()]
        finally:
            client.disconnect()

    return trio.run(ask)


def test_an_authority_without_key_usage_is_accepted(server):
    assert list_members(server.urls[0], server.directory / "ca.pem") == ["m0"]


def test_a_certificate_of_another_authority_is_refused(server):
    with pytest.raises(Unavailable, match="its certificate"):
        list_members(server.urls[0], server.directory / "other.pem")


def test_a_certificate_for_another_host_is_refused(server):
    with pytest.raises(Unavailable, match="Hostname mismatch"):
        list_members(server.urls[0].replace("127.0.0.1", "localhost"), server.directory / "ca.pem")
