"""What the configuration lets be declared. Where it can, a test runs against RabbitMQ too."""

import contextlib
import json

import httpx
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from broker.amqp.errors import PreconditionFailed
from tests.support.node import Node
from tests.support.operations import perform
from tests.support.rabbitmq import RabbitMQ, slow_start
from tests.support.waiting import PATIENCE_S

pytestmark = slow_start

VALIDATOR = "credential_validator.validation_backend = rabbit_credential_validator_"
CONFIG = f"""
vhost_max = 3
cluster_queue_limit = 4
cluster_exchange_limit = 26
runtime_parameters.limits.policy = 1
exchange_types.local_random.enabled = false
deprecated_features.permit.transient_nonexcl_queues = false
deprecated_features.permit.queue_master_locator = false
quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true
default_limits.vhosts.1.pattern = ^shop
default_limits.vhosts.1.max_queues = 1
default_limits.vhosts.2.pattern = ^s
default_limits.vhosts.2.max_connections = 7
default_policies.operator.short.vhost_pattern = ^shop
default_policies.operator.short.queue_pattern = ^q
default_policies.operator.short.max_length = 2
default_policies.operator.short.expires = 1h30m
{VALIDATOR}min_password_length
credential_validator.min_length = 5
"""
QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture(scope="module", params=[Node, RabbitMQ])
def broker(request, tmp_path_factory):
    made = request.param(tmp_path_factory.mktemp("limits"), config=CONFIG, plugins="rabbitmq_management")
    with contextlib.closing(made):
        yield made.start()


@pytest.fixture
def api(broker):
    options = {"auth": ("guest", "guest"), "trust_env": False, "verify": False, "timeout": PATIENCE_S}
    with httpx.Client(base_url=f"http://127.0.0.1:{broker.port + 10000}/api/", **options) as client:
        yield client


def test_new_vhosts_get_the_defaults_that_match_until_there_are_too_many(broker, api):
    assert [api.put(f"vhosts/{name}", json={}).status_code for name in ("shop", "spare", "spare")] == [
        201,
        201,
        204,
    ]
    refusal = api.put("vhosts/more", json={})
    assert refusal.status_code == 400
    assert "cannot create vhost 'more': vhost limit of 3 is reached" in refusal.json()["reason"]
    limits = {row["vhost"]: row["value"] for row in api.get("vhost-limits").json()}
    assert limits == {"shop": {"max-queues": 1}, "spare": {"max-connections": 7}}
    [policy] = api.get("operator-policies").json()
    assert (policy["vhost"], policy["name"], policy["pattern"]) == ("shop", "short", "^q")
    assert policy["definition"] == {"max-length": 2, "expires": 5_400_000}
    channel = broker.connect(vhost="shop").channel()
    channel.confirm_delivery()
    channel.queue_declare("q", durable=True)
    for _ in range(5):
        channel.basic_publish("", "q", b"")
    assert channel.queue_delete("q").method.message_count == 2
    assert api.delete("vhosts/shop").is_success and api.delete("vhosts/spare").is_success


def test_queues_are_limited_however_they_are_declared(broker, api):
    channel, names = broker.channel(), [f"q{number}" for number in range(4)]
    for name in names * 2:
        channel.queue_declare(name, durable=True)
    with pytest.raises(ChannelClosedByBroker, match=r"406.*'more': queue limit in cluster \(4\) is reached"):
        channel.queue_declare("more", exclusive=True)
    assert api.put("queues/%2F/more", json={"durable": True}).status_code == 400
    assert all(api.delete(f"queues/%2F/{name}").is_success for name in names)
    assert broker.channel().queue_declare("more", durable=True) and api.delete("queues/%2F/more").is_success


def test_exchanges_are_limited_and_the_predeclared_ones_count(broker, api):
    channel, room = broker.channel(), 26 - len(api.get("exchanges").json())
    names = [f"e{number}" for number in range(room)]
    for name in names * 2:
        channel.exchange_declare(name)
    with pytest.raises(
        ChannelClosedByBroker, match=r"406.*'more' in vhost '/': exchange limit of 26 is reached"
    ):
        channel.exchange_declare("more")
    assert all(api.delete(f"exchanges/%2F/{name}").is_success for name in names)


def test_parameters_are_limited_by_component(api):
    policy = {"pattern": "^none$", "definition": {"max-length": 1}}
    assert api.put("policies/%2F/one", json=policy).status_code == 201
    assert "component policy is limited to 1" in api.put("policies/%2F/two", json=policy).json()["reason"]


def test_what_is_turned_off_is_refused(broker):
    with pytest.raises(
        ChannelClosedByBroker, match=r"406.*x-local-random exchange is disabled by configuration"
    ):
        broker.channel().exchange_declare("x", "x-local-random")
    with pytest.raises(
        ConnectionClosedByBroker, match=r"541.*Feature `transient_nonexcl_queues` is deprecated"
    ):
        broker.channel().queue_declare("x")
    with pytest.raises(ConnectionClosedByBroker, match=r"541.*Feature `queue_master_locator` is deprecated"):
        broker.channel().queue_declare("x", durable=True, arguments={"x-queue-master-locator": "random"})


def test_a_quorum_queue_may_be_declared_again_as_classic_but_not_the_reverse(broker, api):
    channel, ttl = broker.channel(), {"x-message-ttl": 9}
    channel.queue_declare("moved", durable=True, arguments=QUORUM | ttl | {"x-delivery-limit": 3})
    channel.queue_declare("moved", auto_delete=True, arguments=ttl | {"x-max-priority": 3})
    channel.queue_declare("moved", durable=True, arguments=ttl | {"x-queue-type": "classic"})
    channel.queue_declare("stayed", durable=True)
    for name, arguments, cause in (("moved", {}, "x-message-ttl"), ("stayed", QUORUM, "x-queue-type")):
        with pytest.raises(ChannelClosedByBroker, match=f"406.*inequivalent arg '{cause}'"):
            broker.channel().queue_declare(name, durable=True, arguments=arguments)
        assert api.delete(f"queues/%2F/{name}").is_success


def test_a_password_is_checked_wherever_it_is_set_and_a_hash_is_not(api):
    def put(**fields):
        return api.put("users/till", json={"tags": "", **fields}).status_code

    assert [put(password="four"), put(password="fünf"), put(password="four")] == [400, 201, 400]
    assert put(password_hash="AAAA" * 12) == 204
    assert (
        api.post("definitions", json={"users": [{"name": "b", "password": "four", "tags": []}]}).status_code
        == 400
    )
    assert api.get("users/b").status_code == 404


def test_a_pattern_for_passwords_holds_for_commands_and_for_the_first_users(make_node):
    node = make_node(
        workers=1, config=f"{VALIDATOR}password_regexp\ncredential_validator.regexp = ^\\w+[0-9]$"
    )
    assert node.launch().process.wait() != 0
    assert "'guest'" in node.output and "does not match the validator regular expression" in node.output
    node.env["RABBITMQ_DEFAULT_PASS"] = "good1"
    node.start()
    for command in (("add_user", "till", "hush"), ("change_password", "guest", "hush")):
        refused = node.run("leveretctl", *command)
        assert refused.returncode and "does not match the validator" in refused.stderr
    node.ctl("add_user", "till", "good2")
    node.ctl("clear_password", "till")
    assert "hush" not in node.log


def test_a_limit_that_is_lowered_keeps_what_there_is_and_an_import_past_it_changes_nothing(
    make_node, tmp_path
):
    queues = [{"vhost": "/", "name": name, "durable": True} for name in "ab"]
    (tmp_path / "d.json").write_text(json.dumps({"vhosts": [{"name": "/"}], "queues": queues}))
    node = make_node(workers=1).start()
    node.ctl("import_definitions", tmp_path / "d.json")
    limits = "vhost_max = 1\ncluster_queue_limit = 1\nqueue_types.classic.enabled = false"
    node.config_file.write_text(f"workers = 1\nload_definitions = {tmp_path}/d.json\n{limits}")
    assert node.restart().channel().queue_declare("b", durable=True)
    with pytest.raises(ConnectionClosedByBroker, match=r"541.*queue_types.classic.enabled is false"):
        node.channel().queue_declare("c", durable=True)
    (tmp_path / "more.json").write_text(json.dumps({"vhosts": [{"name": "v"}], "users": [{"name": "u"}]}))
    assert "vhost limit of 1" in node.run("leveretctl", "import_definitions", tmp_path / "more.json").stderr
    assert [row["name"] for row in perform(node, "list_users")] == ["guest"]


def test_a_ram_node_can_be_forbidden(make_node):
    node = make_node(workers=1, config="deprecated_features.permit.ram_node_type = false").start()
    with pytest.raises(PreconditionFailed, match="ram_node_type"):
        perform(node, "join_cluster", target=node.name, node_type="ram")
