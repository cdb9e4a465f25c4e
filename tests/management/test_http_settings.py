"""The access log, and limits on HTTP connections."""

import re
import socket

from tests.support.waiting import PATIENCE_S, eventually


def test_requests_are_logged_with_their_user_and_cannot_forge_a_line(own_api, client_of, tmp_path):
    def lines():
        return "".join(path.read_text() for path in sorted(tmp_path.glob("http/access.log.*"))).splitlines()

    api = own_api(f"management.http_log_dir = {tmp_path}/http")
    size = len(api.get("vhosts/%2F", headers={"user-agent": 'a "b"'}).content)
    eventually(lines)
    client_of(api.node, auth=("x y\nz", "hush")).get("overview")
    first, second = eventually(lambda: len(lines()) == 2 and lines())
    stamp = r"\[\d\d/\w{3}/\d{4}(:\d\d){3} \+0000\]"
    assert re.fullmatch(
        rf'127.0.0.1 - guest {stamp} "GET /api/vhosts/%2F HTTP/1.1" 200 {size} "" "a .x22b.x22"', first
    )
    assert second.startswith(r"127.0.0.1 - x\x20y\nz [") and " 401 " in second and "hush" not in second


def test_connections_end_after_their_requests_or_their_silence(own_api):
    def until_closed(shift, sent):
        with socket.create_connection(("127.0.0.1", api.node.port + shift), PATIENCE_S) as client:
            client.sendall(sent)
            return client.makefile("rb").read()

    limits = "management.tcp.max_keepalive = 2\nmanagement.tcp.request_timeout = 2000\n"
    api = own_api(limits + "prometheus.tcp.idle_timeout = 200")
    request = b"GET /nothing HTTP/1.1\r\nhost: localhost\r\n\r\n"
    assert until_closed(10000, request * 3).count(b"HTTP/1.1 404") == 2
    assert until_closed(10000, request).count(b"HTTP/1.1 404") == 1
    assert b"200" not in until_closed(10020, b"GET /metrics HTTP/1.1\r\n")
