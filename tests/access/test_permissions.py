import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker, ProbableAccessDeniedError

from broker.amqp.errors import PreconditionFailed
from tests.support.operations import Tenant, perform
from tests.support.waiting import eventually


def ignore(*_):
    pass


# Each operation, with every (right, name) that it needs.
OPERATIONS = {
    "exchange.declare": (lambda c: c.exchange_declare("new"), [("configure", "new")]),
    "exchange.declare again": (lambda c: c.exchange_declare("x", "topic"), [("configure", "x")]),
    "exchange.declare with an alternate": (
        lambda c: c.exchange_declare("new", arguments={"alternate-exchange": "x"}),
        [("configure", "new"), ("read", "new"), ("write", "x")],
    ),
    "exchange.delete": (lambda c: c.exchange_delete("x"), [("configure", "x")]),
    "exchange.bind": (lambda c: c.exchange_bind("y", "x", "new"), [("write", "y"), ("read", "x")]),
    "exchange.unbind": (lambda c: c.exchange_unbind("y", "x", "k"), [("write", "y"), ("read", "x")]),
    "queue.declare": (lambda c: c.queue_declare("new"), [("configure", "new")]),
    "queue.declare again": (lambda c: c.queue_declare("q"), [("configure", "q")]),
    "queue.declare with no name": (lambda c: c.queue_declare(""), [("configure", r"amq\.gen.*")]),
    "queue.declare with a dead letter exchange": (
        lambda c: c.queue_declare("new", arguments={"x-dead-letter-exchange": "x"}),
        [("configure", "new"), ("read", "new"), ("write", "x")],
    ),
    "queue.delete": (lambda c: c.queue_delete("q"), [("configure", "q")]),
    "queue.purge": (lambda c: c.queue_purge("q"), [("read", "q")]),
    "queue.bind": (lambda c: c.queue_bind("q", "x", "new"), [("write", "q"), ("read", "x")]),
    "queue.unbind": (lambda c: c.queue_unbind("q", "x", "k"), [("write", "q"), ("read", "x")]),
    "basic.publish": (lambda c: c.basic_publish("x", "k", b""), [("write", "x")]),
    "basic.publish to the default": (lambda c: c.basic_publish("", "q", b""), [("write", r"amq\.default")]),
    "basic.get": (lambda c: c.basic_get("q", auto_ack=True), [("read", "q")]),
    "basic.consume": (lambda c: c.basic_consume("q", ignore, auto_ack=True), [("read", "q")]),
}


@pytest.fixture
def furnished(tenant):
    channel = tenant.channel()
    channel.exchange_declare("x", "topic")
    channel.exchange_declare("y", "topic")
    channel.queue_declare("q")
    channel.queue_bind("q", "x", "k")
    channel.exchange_bind("y", "x", "k")
    channel.basic_publish("x", "k", b"kept")
    return tenant


def state(tenant):
    return tenant.do("export_definitions"), tenant.queue("q")["messages_ready"]


def refused(action, *arguments):
    with pytest.raises(ChannelClosedByBroker) as refusal:
        action(*arguments)
    assert refusal.value.reply_code == 403
    return refusal.value.reply_text


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_needs_each_of_its_permissions_and_no_other(furnished, name):
    action, needs = OPERATIONS[name]
    before = state(furnished)
    for right, resource in needs:
        furnished.permit(**{right: f"^(?!{resource}$)"})
        assert f"{right} access to" in refused(action, furnished.channel())
        assert state(furnished) == before
    rights = {
        right: "|".join(f"^{r}$" for needed, r in needs if needed == right)
        for right in ("configure", "write", "read")
    }
    furnished.permit(**rights)
    action(furnished.channel())


def test_a_passive_declare_needs_any_one_permission(furnished):
    furnished.permit("", "", "")
    refused(furnished.channel().queue_declare, "q", True)
    refused(furnished.channel().exchange_declare, "x", "topic", True)
    furnished.permit("", "", "^q$")
    assert furnished.channel().queue_declare("q", passive=True).method.message_count == 1


def test_a_transaction_cannot_publish_without_permission(furnished):
    furnished.permit(write="")
    channel = furnished.connect().channel()
    channel.tx_select()
    channel.basic_publish("x", "k", b"")
    refused(channel.tx_commit)
    assert furnished.queue("q")["messages"] == 1


def test_a_route_that_was_used_is_refused_once_its_permission_goes(furnished):
    channels = [furnished.channel() for _ in range(3)]
    for channel in channels * 2:
        channel.basic_publish("x", "k", b"")
    furnished.permit(write="")
    for channel in channels:
        refused(channel.basic_publish, "x", "k", b"")
    assert furnished.queue("q")["messages"] == 7


def test_one_users_route_does_not_serve_another(furnished):
    stranger = Tenant(furnished.node)
    furnished.do("set_permissions", user=stranger.name, configure="", write="", read=".*")
    for channel in [furnished.channel() for _ in range(3)]:
        channel.basic_publish("x", "k", b"")
    for connection in [furnished.node.connect(stranger.name, "secret", furnished.name) for _ in range(3)]:
        channel = connection.channel()
        channel.confirm_delivery()
        refused(channel.basic_publish, "x", "k", b"")


@pytest.mark.parametrize(
    "revoke", [lambda t: t.permit(read=""), lambda t: t.do("clear_permissions", user=t.name)]
)
def test_a_consumer_is_cancelled_when_it_may_no_longer_read(furnished, revoke):
    channel, cancels = furnished.channel(), []
    channel.add_on_cancel_callback(cancels.append)
    channel.basic_consume("q", ignore)
    revoke(furnished)
    eventually(lambda: channel.connection.process_data_events(0.01) or cancels)
    assert furnished.queue("q")["consumers"] == 0


def test_a_new_permission_holds_on_an_open_connection(furnished):
    furnished.permit(read="")
    connection = furnished.connect()
    refused(connection.channel().basic_get, "q")
    furnished.permit()
    assert connection.channel().basic_get("q")[2] == b"kept"


def test_topic_permissions_limit_the_keys_of_publishes_and_bindings(furnished):
    channel, me = furnished.channel(), furnished.name
    channel.basic_publish("x", "k", b"")
    furnished.do("set_topic_permissions", user=me, exchange="x", write=r"^{username}\.", read=r"^{vhost}\.")
    assert "topic 'k'" in refused(channel.basic_publish, "x", "k", b"")
    refused(
        furnished.channel().basic_publish, "x", f"{me}.a", b"", pika.BasicProperties(headers={"CC": ["k"]})
    )
    refused(furnished.channel().queue_bind, "q", "x", "#")
    refused(furnished.channel().queue_unbind, "q", "x", "k")
    refused(furnished.channel().exchange_bind, "y", "x", "#")
    channel = furnished.channel()
    channel.queue_bind("q", "x", f"{me}.#")
    channel.basic_publish("x", f"{me}.a", b"")
    channel.basic_publish("y", "other exchanges are free", b"")
    furnished.do("clear_topic_permissions", user=me)
    channel.basic_publish("x", "k", b"")
    assert furnished.queue("q")["messages"] == 4


def test_a_topic_pattern_that_a_name_spoils_allows_nothing(furnished):
    furnished.do(
        "set_topic_permissions",
        user=furnished.name,
        exchange="x",
        write="[{username}]|[z-{username}]",
        read="",
    )
    refused(furnished.channel().basic_publish, "x", furnished.name, b"")


def test_only_an_impersonator_may_claim_another_user_id(furnished):
    claim = pika.BasicProperties(user_id="guest")
    with pytest.raises(ChannelClosedByBroker, match="user_id"):
        furnished.channel().basic_publish("x", "k", b"", claim)
    perform(furnished.node, "put_user", name=furnished.name, tags="impersonator")
    furnished.channel().basic_publish("x", "k", b"", claim)


def test_a_user_cannot_open_another_vhost(tenant):
    with pytest.raises(ProbableAccessDeniedError, match="530"):
        tenant.node.connect(tenant.name, "secret", "/")


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_touches_another_vhosts_things_of_the_same_name(furnished, name):
    neighbour, before = Tenant(furnished.node), state(furnished)
    channel = neighbour.channel()
    channel.exchange_declare("x", "topic")
    channel.exchange_declare("y", "topic")
    channel.queue_declare("q")
    assert channel.basic_get("q") == (None, None, None)
    OPERATIONS[name][0](channel)
    assert state(furnished) == before


def test_another_vhosts_queue_is_not_found(furnished):
    with pytest.raises(ChannelClosedByBroker, match="404"):
        Tenant(furnished.node).channel().queue_declare("q", passive=True)


def test_a_reply_address_leads_nowhere_from_another_vhost(furnished):
    channel, replies = furnished.channel(), []
    channel.queue_purge("q")
    channel.basic_consume(
        "amq.rabbitmq.reply-to", lambda *delivery: replies.append(delivery[3]), auto_ack=True
    )
    channel.basic_publish("", "q", b"", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    address = channel.basic_get("q")[1].reply_to
    Tenant(furnished.node).channel().basic_publish("", address, b"foreign")
    furnished.channel().basic_publish("", address, b"own")
    eventually(lambda: channel.connection.process_data_events(0.01) or replies)
    assert replies == [b"own"]


@pytest.mark.parametrize("operation", ["delete_user", "delete_vhost"])
def test_deleting_a_user_or_vhost_closes_its_connections_only(furnished, operation):
    connection, bystander = furnished.connect(), Tenant(furnished.node).channel()
    connection.channel().basic_consume("q", ignore)
    perform(furnished.node, operation, name=furnished.name)
    with pytest.raises(ConnectionClosedByBroker, match="320"):
        eventually(lambda: connection.process_data_events(0.01))
    bystander.queue_declare("still here")
    assert not [row for row in perform(furnished.node, "list_permissions") if row["user"] == furnished.name]


def test_a_vhost_that_is_made_again_is_empty(furnished):
    perform(furnished.node, "delete_vhost", name=furnished.name)
    perform(furnished.node, "put_vhost", name=furnished.name)
    furnished.permit()
    assert furnished.channel().queue_declare("q").method.message_count == 0


def test_a_pattern_that_backtracks_for_ever_refuses_and_hangs_nothing(tenant):
    tenant.permit(configure=r"^(?=(a|aa)+$)(a|a)*\1b")
    refused(tenant.channel().queue_declare, "a" * 200 + "!")
    tenant.permit(configure=r"^(?!amq\.).*")
    tenant.channel().queue_declare("a" * 200 + "!")


@pytest.mark.parametrize(
    "pattern",
    [
        "(",
        "a" * 20_000,
        "(((a{1000}){1000}){1000})",
        "(?x)((a{1000}) {1000}) {1000}",
        "(?:(?:a{999})(?#){999})(?#){999}",
        "(" * 5000 + ")" * 5000,
    ],
    ids=lambda pattern: pattern[:30],
)
def test_a_broken_or_huge_pattern_is_refused(tenant, pattern):
    with pytest.raises(PreconditionFailed, match="not a usable regular expression"):
        tenant.permit(read=pattern)


def test_ordinary_counted_repeats_are_allowed(tenant):
    uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    tenant.permit(configure="|".join(f"^{prefix}-{uuid}$" for prefix in "abcdefghijklmnopqrst"))
    tenant.channel().queue_declare("t-01234567-0123-0123-0123-0123456789ab")
