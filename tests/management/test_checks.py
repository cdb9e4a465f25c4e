"""Health checks and settings that a comparison on default settings does not reach."""

from datetime import UTC, datetime, timedelta

import trustme

from tests.support.waiting import eventually

CHECKS = "health/checks/"


def failing(api, *names):
    return {name for name in names if api.get(CHECKS + name, auth=None).status_code == 503}


def test_probes_need_no_login_and_fail_at_the_connection_limit_and_in_maintenance(own_api):
    api = own_api("connection_max = 2\n")
    probes = ("is-in-service", "ready-to-serve-clients", "below-node-connection-limit")
    api.node.connect()
    assert failing(api, *probes) == set()
    last = api.node.connect()
    assert failing(api, *probes) == set(probes[1:])
    last.close()
    eventually(lambda: not failing(api, *probes))
    api.node.ctl("drain")
    assert failing(api, *probes) == set(probes[:2])


def test_the_expiry_check_judges_the_certificate_that_is_served(own_api, tmp_path):
    authority, certificate, key = trustme.CA(), tmp_path / "certificate.pem", tmp_path / "key.pem"
    old, new = (
        authority.issue_cert("127.0.0.1", not_after=datetime.now(UTC) + timedelta(days)) for days in (3, 300)
    )
    old.cert_chain_pems[0].write_to_path(certificate)
    old.private_key_pem.write_to_path(key)
    files = f"management.ssl.certfile = {certificate}\nmanagement.ssl.keyfile = {key}\n"
    api = own_api(files + "management.tcp.ip = 127.0.0.1\nmanagement.ssl.ip = 127.0.0.1\n")
    new.cert_chain_pems[0].write_to_path(certificate)  # Without its key it cannot be served.
    (expiring,) = api.get(CHECKS + "certificate-expiration/1/weeks").json()["expired"]
    assert (expiring["protocol"], len(expiring["certfile_expires_on"])) == ("https", 1)
    new.private_key_pem.write_to_path(key)
    eventually(lambda: api.get(CHECKS + "certificate-expiration/1/weeks").is_success, 90)


def test_restricted_changes_are_refused_by_every_way_in(own_api):
    api = own_api(
        "management.restrictions.operator_policy_changes.disabled = true\n"
        "management.restrictions.quorum_queue_replica_operations.disabled = true\n"
    )
    policy = {"pattern": "^", "definition": {"max-length": 1}}
    imported = {"parameters": [{"vhost": "/", "component": "operator_policy", "name": "p", "value": policy}]}
    answers = [
        api.put("operator-policies/%2F/p", json=policy),
        api.put("parameters/operator_policy/%2F/p", json={"value": policy}),
        api.delete(f"queues/quorum/replicas/on/{api.node.name}/shrink"),
    ]
    assert [answer.status_code for answer in answers] == [405] * 3
    assert api.post("definitions", json=imported).is_client_error
    assert api.read("operator-policies") == []
    assert api.read("overview")["is_op_policy_updating_enabled"] is False


def test_logins_are_counted_until_they_are_reset(own_api):
    api = own_api()
    path = f"auth/attempts/{api.node.name}"

    def counted():
        return {
            row["protocol"]: (row["auth_attempts"], row["auth_attempts_failed"]) for row in api.read(path)
        }

    api.node.connect()
    api.get("whoami", auth=("guest", "wrong"))
    assert counted() == {"amqp091": (1, 0), "http": (2, 1)}
    api.delete(path)
    assert counted() == {"http": (1, 0)}


def test_a_queue_is_idle_since_its_figures_last_changed(api, vhost, channel):
    def idle_since():
        return api.read(f"queues/{vhost}/q").get("idle_since")

    channel.queue_declare("q")
    declared = eventually(idle_since)
    channel.basic_publish("", "q", b"m")
    assert declared < eventually(idle_since)
    assert api.delete("reset").status_code == 204


def test_a_user_with_a_bad_limit_or_permission_is_not_half_made(api, vhost):
    rights = {"configure": "", "write": "", "read": ""}
    for extra in ({"limits": {"max-nothing": 1}}, {"permissions": {vhost: rights, "none": rights}}):
        assert api.put(f"users/{vhost}", json={"password": "p", "tags": "", **extra}).status_code == 400
        assert api.get(f"users/{vhost}").status_code == 404
