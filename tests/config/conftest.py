import contextlib
import logging
import ssl
from pathlib import Path

import pytest
import trustme

from broker import logs
from broker.config.environment import read_environment
from broker.config.errors import ConfigError
from broker.config.load import load_settings


class Site:
    """A home and a configuration directory of one test's own."""

    def __init__(self, home):
        self.home = home
        self.directory = home / ".config/leveret"

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def environment(self, **variables):
        base = {"HOME": self.home, "SYS_PREFIX": self.home, "PATH": "/usr/bin:/bin"}
        return read_environment({name: str(value) for name, value in (base | variables).items()})

    def load(self, conf=None, advanced=None, **variables):
        if conf is not None:
            self.write("rabbitmq.conf", conf)
        if advanced is not None:
            self.write("advanced.config", advanced)
        return load_settings(self.environment(**variables))

    def settings(self, conf=None, advanced=None, **variables):
        return self.load(conf, advanced, **variables).settings

    def refusal(self, conf=None, advanced=None, **variables):
        with pytest.raises(ConfigError) as refusal:
            self.load(conf, advanced, **variables)
        assert str(refusal.value).isprintable()
        return str(refusal.value).replace(f"{self.directory}/", "")


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def configure(site):
    handlers = set(logging.getLogger().handlers)

    def configure(conf="", **variables):
        settings, environment = site.settings(conf, **variables), site.environment(**variables)
        logs.configure(settings, environment)
        path = logs.log_file(settings, environment)
        return path and Path(path)

    yield configure
    for handler in set(logging.getLogger().handlers) - handlers:
        if type(handler).__module__.startswith(("broker.logs", "logging")):
            logs.remove_output(handler)
    logging.getLogger(logs.ROOT).setLevel(logging.NOTSET)
    logging.captureWarnings(False)


class Certificates:
    def __init__(self, directory):
        self.directory = directory
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(directory / "ca.pem")
        server = self.authority.issue_cert("localhost", key_type=trustme.KeyType.RSA)
        server.cert_chain_pems[0].write_to_path(directory / "server.pem")
        server.private_key_pem.write_to_path(directory / "server.key")

    def client_context(self, identity=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if identity:
            identity.configure_cert(context)
        return context

    def handshake(self, server_context, client_context=None, session=None):
        """The server's end of a connection made in memory. The other is left in `client`."""
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        server = server_context.wrap_bio(to_server, to_client, server_side=True)
        client_context = client_context or self.client_context()
        self.client = client_context.wrap_bio(to_client, to_server, False, "localhost", session)
        for _ in range(4):
            with contextlib.suppress(ssl.SSLWantReadError):
                self.client.do_handshake()
            try:
                server.do_handshake()
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError:
                with contextlib.suppress(ssl.SSLError):
                    self.client.do_handshake()
                raise
            return server
        raise AssertionError("the handshake did not finish")


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))
