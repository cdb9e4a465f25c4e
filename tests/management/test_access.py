"""Tags, permissions, sessions and other sites."""

import socket
from urllib.parse import quote

import httpx
import psutil
import pytest

from broker.management.api.sessions import SESSIONS_OF_A_USER_MAX, Sessions

SCRIPTED = {"X-Requested-With": "test"}
POLICY = {"pattern": ".", "definition": {"max-length": 1}}
MESSAGE = {"routing_key": "q", "payload": "m"}
GET = {"count": 1, "ackmode": "ack_requeue_true"}


@pytest.mark.parametrize("auth", [None, ("guest", "wrong"), ("guest", ""), ("nobody", "guest")])
def test_a_bad_login_is_refused(api, auth):
    response = api.get("whoami", auth=auth)
    assert (response.status_code, response.headers["www-authenticate"][:5]) == (401, "Basic")
    assert "www-authenticate" not in api.get("whoami", auth=auth, headers=SCRIPTED).headers


@pytest.mark.parametrize(
    ("tags", "allowed"),
    [("", ""), ("management", "w"), ("policymaker", "wp"), ("monitoring", "wn"), ("administrator", "wpnuol")],
)
def test_each_tag_allows_what_it_does_in_rabbitmq(user_with, vhost, tags, allowed):
    user = user_with(tags)
    responses = {
        "w": user.get("whoami"),
        "p": user.put(f"policies/{vhost}/p", json=POLICY),
        "n": user.get("nodes"),
        "u": user.get("users"),
        "o": user.put(f"operator-policies/{vhost}/p", json=POLICY),
        "l": user.put(f"parameters/vhost-limits/{vhost}/limits", json={"value": {"max-queues": 9}}),
    }
    assert "".join(letter for letter, one in responses.items() if one.is_success) == allowed
    assert {one.status_code for one in responses.values() if not one.is_success} <= {401}


def test_a_user_sees_only_its_own_vhosts_and_connections(api, vhost, channel, user_with):
    api.make(f"queues/%2F/{vhost}")
    api.make(f"queues/{vhost}/q")
    api.ask("exchanges/%2F/amq.default/publish", routing_key=vhost, payload="m")
    user, monitor = user_with(), user_with("monitoring")
    for kind in ("queues", "exchanges", "bindings"):
        assert {row["vhost"] for row in user.read(kind)} == {vhost}
    assert [row["name"] for row in user.read("vhosts")] == [vhost]
    assert user.read("overview", lengths_age=60)["queue_totals"]["messages"] == 0
    assert user.read("connections") == user.read("channels") == []
    assert user.get(f"queues/%2F/{vhost}").status_code == 401
    assert monitor.read("vhosts/%2F")["messages"] >= 1
    assert monitor.get(f"queues/%2F/{vhost}").status_code == 401
    assert monitor.get(f"queues/%2F/{vhost}/messages").status_code == 401
    path = "connections/" + quote(monitor.read(f"vhosts/{vhost}/connections")[0]["name"])
    assert [one.status_code for one in (user.get(path), user.delete(path), monitor.delete(path))] == [401] * 3


@pytest.mark.parametrize(
    ("lacking", "method", "path", "body"),
    [
        ("configure", "PUT", "queues/{}/new", {}),
        ("configure", "DELETE", "queues/{}/q", None),
        ("configure", "PUT", "exchanges/{}/new", {}),
        ("write", "PUT", "queues/{}/new", {"arguments": {"x-dead-letter-exchange": ""}}),
        ("write", "PUT", "exchanges/{}/new", {"arguments": {"alternate-exchange": "amq.topic"}}),
        ("write", "POST", "exchanges/{}/amq.default/publish", MESSAGE),
        ("write", "POST", "bindings/{}/e/amq.topic/q/q", {}),
        ("write", "POST", "queues/{}/q/replay", {}),
        ("read", "POST", "queues/{}/q/replay", {}),
        ("read", "POST", "bindings/{}/e/amq.topic/q/q", {}),
        ("read", "POST", "queues/{}/q/get", GET),
        ("read", "GET", "queues/{}/q/messages", None),
        ("read", "DELETE", "queues/{}/q/contents", None),
    ],
)
def test_amqp_permissions_hold_even_for_an_administrator(api, vhost, user_with, lacking, method, path, body):
    api.make(f"queues/{vhost}/q")
    refused = user_with("administrator", **{lacking: ""}).request(method, path.format(vhost), json=body)
    assert refused.status_code == (400 if path.endswith("publish") else 401)
    assert f"{lacking} access" in refused.json()["reason"]
    assert user_with().request(method, path.format(vhost), json=body).is_success


def test_topic_permissions_hold(api, vhost, user_with):
    user = user_with()
    api.make(f"queues/{vhost}/q")
    api.make(f"topic-permissions/{vhost}/{user.name}", exchange="amq.topic", write="^a", read="^a")
    for path in (f"exchanges/{vhost}/amq.topic/publish", f"bindings/{vhost}/e/amq.topic/q/q"):
        tried = [user.post(path, json=MESSAGE | {"routing_key": key}).is_success for key in "ab"]
        assert tried == [True, False]


def test_a_session_lasts_until_logout_or_a_new_password(api, user_with):
    browser = user_with()
    browser.auth = None

    def status():
        return browser.get("whoami", headers=SCRIPTED).status_code

    login = browser.post("login", json={"username": browser.name, "password": "pässword"})
    assert "HttpOnly" in login.headers["set-cookie"]
    assert (status(), browser.get("whoami").status_code) == (200, 401)
    kept = dict(browser.cookies)
    browser.delete("login")
    browser.cookies = kept
    assert status() == 401
    browser.cookies.clear()
    browser.ask("login", username=browser.name, password="pässword")
    api.make(f"users/{browser.name}", **api.read(f"users/{browser.name}") | {"tags": "monitoring"})
    assert status() == 200
    api.make(f"users/{browser.name}", password="another")
    assert status() == 401


def test_sessions_expire_and_are_bounded():
    expired, sessions = Sessions(0), Sessions(60)
    assert expired.find(expired.begin("u", "")) is None
    tokens = [sessions.begin(user, "") for user in ["other"] + ["u"] * (SESSIONS_OF_A_USER_MAX + 1)]
    assert [bool(sessions.find(token)) for token in tokens[:3]] == [True, False, True]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_cross_site_request_changes_nothing(api, vhost, headers):
    assert api.put(f"queues/{vhost}/q", headers=headers).status_code == 401
    assert api.read(f"queues/{vhost}") == []
    assert api.put(f"queues/{vhost}/q", headers={"Origin": api.root}).status_code == 201


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "127.0.0.1, 192.0.2.7"},
        {"Origin": "http://other.example", "Host": "other.example"},
    ],
)
def test_guest_is_not_local_through_a_proxy_or_a_foreign_name(api, user_with, headers):
    assert "localhost" in api.get("whoami", headers=headers).json()["reason"]
    assert user_with().get("whoami", headers=headers).status_code == 200


def test_guest_is_refused_from_another_address(api, user_with):
    own = (one for group in psutil.net_if_addrs().values() for one in group if one.family == socket.AF_INET)
    if not (address := next((one.address for one in own if not one.address.startswith("127.")), None)):
        pytest.skip("this machine has only loopback addresses")
    with httpx.Client(transport=httpx.HTTPTransport(local_address=address), trust_env=False) as outside:
        assert outside.get(f"{api.root}/api/whoami", auth=("guest", "guest")).status_code == 401
        assert outside.get(f"{api.root}/api/whoami", auth=(user_with().name, "pässword")).status_code == 200
