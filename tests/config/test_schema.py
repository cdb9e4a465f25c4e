"""Keys against RabbitMQ's own schema, and the rules that join several of them."""

import re

import pytest

from broker.config import keys, tls_files
from broker.config.render import render_environment
from broker.config.settings import DefaultLimits, DefaultPolicy, SslOptions
from tests.support.rabbitmq import rabbitmq_prefix

APPLICATIONS = ("rabbit", "credentials_obfuscation")
PLUGINS = ("management", "management_agent", "prometheus", "trust_store", "web_dispatch")
# Words by which a key looks like a limit, a protection or a default.
WEIGHTY = re.compile(r"max|limit|default|auth|verify|password|restrict|timeout|enabled|disable")
# Such keys that are inert all the same, since they tune what Leveret does not have.
TUNING = re.compile(
    r"""raft\. | mirroring_sync | mnesia | khepri | cluster_formation\.(lock|discovery|registration)
    | oauth | uaa | definitions\.tls | trust_store\.(ssl|https) | crl_sources | shutdown_timeout | stream\.
    | session_max | link_max | worker_pool | default_version | commands_soft_limit | credentials_obfuscation
    | disable_(stats|metrics_collector) | api_reference | send_timeout_close | outgoing
    | background_gc | port_range""",
    re.VERBOSE,
)


def test_each_of_rabbitmqs_keys_is_known_and_none_that_matters_is_inert():
    plugins = rabbitmq_prefix() / "lib/rabbitmq/plugins"
    names = (*APPLICATIONS, *(f"rabbitmq_{name}" for name in PLUGINS))
    schemas = "".join(next(plugins.glob(f"{name}-*/priv/schema/*.schema")).read_text() for name in names)
    spellings = set(re.findall(r'(?m)^\s*\{mapping,\s*"([^"]+)"', schemas))
    spellings.remove("message_interceptors.$stage.$name.$key")  # Only three such keys are valid.
    assert len(spellings) > 450
    without_effect = [key for key in sorted(spellings) if not keys.find_setting(tuple(key.split(".")))]
    assert [key for key in without_effect if not keys.is_inert(tuple(key.split(".")))] == []
    assert [key for key in without_effect if WEIGHTY.search(key) and not TUNING.search(key)] == []


@pytest.mark.parametrize("text", ["heartbeat = 5\n", "\ufeff# Ours\r\n\r\n  listeners.tcp.default=1\r\n"])
def test_lines_in_a_file_of_terms_are_told_where_they_belong(site, text):
    assert site.refusal("", text).endswith("where Erlang terms belong; move them to rabbitmq.conf")
    site.write("rabbitmq.config", text)
    assert site.refusal() == (
        "rabbitmq.config: holds 'key = value' lines, where Erlang terms belong; rename it to rabbitmq.conf"
    )


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "there is no file"), ("\n", "is empty"), ("hush\nhush", "has more")]
)
def test_a_password_file_that_gives_no_password_stops_the_start(site, content, cause):
    path = site.home / "missing" if content is None else site.write("secret", content)
    refusal = site.refusal(RABBITMQ_DEFAULT_USER="admin", RABBITMQ_DEFAULT_PASS_FILE=path)
    assert refusal.startswith("RABBITMQ_DEFAULT_PASS_FILE: ") and cause in refusal and "hush" not in refusal


def test_a_password_and_its_file_exclude_each_other(site):
    both = {"RABBITMQ_DEFAULT_PASS": "a", "RABBITMQ_DEFAULT_PASS_FILE": site.write("secret", "b")}
    assert "set only one" in site.refusal(**both)


def test_vhost_defaults_read_alike_in_both_formats(site):
    conf = """default_limits.vhosts.b.max_queues = 2
        default_limits.vhosts.a.pattern = ^a
        default_limits.vhosts.a.max_connections = 1
        default_policies.operator.p.expires = 1h30m
        default_policies.operator.p.max_length_bytes = 1MB
        default_policies.operator.p.classic_queues.ha_mode = nodes
        default_policies.operator.p.classic_queues.ha_params = a@b, c@d
        deprecated_features.permit.global_qos = false"""
    settings = site.settings(conf)
    assert settings.default_limits == (
        DefaultLimits("a", "^a", {"max-connections": 1}),
        DefaultLimits("b", ".*", {"max-queues": 2}),
    )
    definition = {
        "expires": 5_400_000,
        "max-length-bytes": 2**20,
        "ha-mode": "nodes",
        "ha-params": ["a@b", "c@d"],
    }
    assert settings.default_policies == (DefaultPolicy("p", definition=definition),)
    again = site.settings("", render_environment(settings) + ".")
    assert (again.default_limits, again.default_policies) == (
        settings.default_limits,
        settings.default_policies,
    )
    as_map = site.settings("", "[{rabbit, [{permit_deprecated_features, #{global_qos => false}}]}].")
    assert not any(one.permits("global_qos") for one in (settings, again, as_map))


def test_a_timeout_for_http_neither_makes_a_listener_nor_opens_one(site):
    lines = ("tcp.idle_timeout = 9", "tcp.inactivity_timeout = 7", "ssl.max_keepalive = 1")
    conf = "".join(f"management.{line}\n" for line in lines)
    [listener] = site.settings(conf).management.listeners
    assert (listener.host, listener.idle_timeout, listener.max_keepalive) == ("127.0.0.1", 7, None)


def test_a_rule_for_passwords_that_nothing_applies_gets_a_notice(site):
    [notice] = site.load("credential_validator.min_length = 30").notices
    assert notice.endswith("validation_backend = rabbit_credential_validator_min_password_length")


def test_a_trust_store_that_leveret_cannot_read_stops_the_start(site):
    refusal = site.refusal("trust_store.providers.1 = http", RABBITMQ_ENABLED_PLUGINS="rabbitmq_trust_store")
    assert refusal.startswith("rabbitmq.conf:1: trust_store.providers: ")


def test_a_target_group_size_counts_only_with_reconciliation_on(site):
    prefix = "quorum_queue.continuous_membership_reconciliation."
    conf = f"quorum_queue.initial_cluster_size = 1\n{prefix}target_group_size = 5\n"
    assert site.settings(conf).quorum_cluster_size == 1
    assert site.settings(f"{conf}{prefix}enabled = true").quorum_cluster_size == 5


def test_variables_set_the_log_and_the_product(site):
    variables = {
        "RABBITMQ_LOG": "warning,queue=debug,-channel,prelaunch=info,+json",
        "RABBITMQ_PRODUCT_NAME": "Ours",
    }
    settings = site.settings("log.default.level = error\nproduct.name = Theirs", **variables)
    assert (settings.log.level, settings.log.file_formatter, settings.product_name) == (
        "warning",
        "json",
        "Ours",
    )
    assert settings.log.categories == {"queue": "debug", "channel": "none"}
    assert site.refusal(RABBITMQ_LOG="queue=loud").startswith("RABBITMQ_LOG: log.queue.level: 'loud'")
    assert site.load(RABBITMQ_SSL_VERIFY="verify_peer").notices == (
        "RABBITMQ_SSL_VERIFY has no effect in Leveret",
    )


@pytest.mark.parametrize(
    "pair",
    [
        "{incoming_message_interceptors, [{set_header_timestamp, false}]}",
        "{message_interceptors, [{rabbit_msg_interceptor_timestamp, #{overwrite => false}}]}",
    ],
)
def test_interceptors_are_read_from_terms(site, pair):
    settings = site.settings("", f"[{{rabbit, [{pair}]}}].")
    assert (settings.timestamp_overwrites, settings.routing_node_overwrites) == (False, None)


def test_a_trust_store_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tls_files, "TRUST_STORE_FILES_MAX", 1)
    for name in "ab":
        (tmp_path / name).touch()
    with pytest.raises(tls_files.OptionError, match="has more than 1 files"):
        tls_files.read_files(SslOptions(), "ssl_options", str(tmp_path))
