"""The management process: its ports, its settings and its restarts."""

import socket
import ssl

import httpx
import psutil
import pytest
import trustme

from tests.support.waiting import PATIENCE_S, eventually


def listening(node):
    sockets = psutil.Process(node.process.pid).net_connections()
    return {one.laddr.port - node.port: one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}


def test_by_default_it_listens_on_loopback_only(own_api):
    api = own_api(plugins=None)
    assert api.read("whoami")["name"] == "guest"
    assert listening(api.node)[10000] == "127.0.0.1"
    assert 10020 not in listening(api.node)


def test_a_port_in_use_is_one_clear_line(make_node):
    node = make_node(plugins=None)
    with socket.create_server(("127.0.0.1", node.port + 10000)):
        assert node.launch().process.wait(PATIENCE_S) != 0
    (line,) = node.output.splitlines()
    assert f"cannot listen for http on 127.0.0.1, port {node.port + 10000}" in line


def test_it_is_restarted_and_clients_of_the_broker_do_not_notice(own_api):
    api = own_api()
    channel = api.node.channel()
    channel.queue_declare("q", exclusive=True)
    api.read("overview")
    killed = api.node.children()["management"]
    killed.kill()
    eventually(lambda: not killed.is_running())
    channel.basic_publish("", "q", b"m")
    assert [row["messages"] for row in api.read("queues")] == [1]


def test_enabling_and_disabling_take_effect_at_once(own_api):
    api = own_api(plugins="")
    assert (
        api.node.run("leveret-plugins", "enable", "rabbitmq_management", "rabbitmq_prometheus").returncode
        == 0
    )
    assert api.read("overview")["node"] == api.node.name
    assert api.node.run("leveret-plugins", "disable", "rabbitmq_management").returncode == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", api.node.port + 10000))
    assert "rabbitmq_identity_info" in api.metrics()
    assert api.node.run("leveret-plugins", "disable", "rabbitmq_prometheus").returncode == 0
    eventually(lambda: "management" not in api.node.children())


def test_it_stops_and_starts_with_the_application(own_api):
    api = own_api()
    api.node.ctl("stop_app")
    assert listening(api.node) == {}
    api.node.ctl("start_app")
    assert api.read("aliveness-test/%2F") == {"status": "ok"}


def test_the_console_is_served_with_a_security_policy(api):
    page = api.get(f"{api.root}/", auth=None)
    assert page.headers["content-type"].startswith("text/html")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert api.get(f"{api.root}/", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
    assert api.get(f"{api.root}/js/..%2F..%2Fsite.py").status_code == 404


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /api/whoami HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        b"GET /api/whoami HTTP/1.0\r\nAuthorization: Basic \xff\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\nHost: a\r\n\r\n",
        b"AMQP\0\0\x09\x01\r\n\r\n",
        b"PUT /api/vhosts/v HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n" + b" " * 2_000_000,
    ],
    ids=range(5),
)
def test_an_odd_request_is_answered_and_its_socket_closed(api, sent):
    before = api.node.children()["management"].pid
    with socket.create_connection(("127.0.0.1", api.node.port + 10000), PATIENCE_S) as client:
        client.sendall(sent)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 40")
    assert api.node.children()["management"].pid == before


def test_prefix_headers_and_cors_are_applied(own_api):
    config = """management.path_prefix = /mq
management.cors.allow_origins.1 = https://ops.example
management.csp.policy = default-src 'none'
management.login_session_timeout = 2
prometheus.path = /metrics/own
"""
    api, friend = own_api(config, prefix="/mq"), {"Origin": "https://ops.example"}
    assert (
        api.get(f"{api.root}/mq", follow_redirects=True).headers["content-security-policy"]
        == "default-src 'none'"
    )
    assert api.get(f"{api.root}/api/whoami").status_code == 404
    cookie = api.post("login", json={"username": "guest", "password": "guest"}).headers["set-cookie"]
    assert "Max-Age=120; Path=/mq/" in cookie
    assert api.options(
        "vhosts/v", headers=friend | {"Access-Control-Request-Method": "PUT"}, auth=None
    ).is_success
    made = api.put("vhosts/v", headers=friend | {"Sec-Fetch-Site": "cross-site"})
    assert (made.status_code, made.headers["access-control-allow-origin"]) == (201, friend["Origin"])
    assert api.put("vhosts/w", headers={"Origin": "https://other.example"}).status_code == 401
    assert "rabbitmq_queues " in api.metrics("/own")


def test_it_serves_tls_and_knows_when_its_certificate_expires(own_api, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    node = own_api(f"management.ssl.certfile = {pem}\nmanagement.ssl.keyfile = {pem}\n").node
    authority.configure_trust(trust := ssl.create_default_context())
    base = f"https://127.0.0.1:{node.port + 9999}/api/health/checks/certificate-expiration/"
    with httpx.Client(
        base_url=base, auth=("guest", "guest"), verify=trust, trust_env=False, timeout=PATIENCE_S
    ) as api:
        assert [api.get(within).status_code for within in ("1/days", "2000/years")] == [200, 503]
