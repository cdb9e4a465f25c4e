"""A finding tells a user only what that user could also read elsewhere."""

import json

import pika
import pytest

from tests.management.test_findings import appears, found, publish
from tests.support import wire


def channel_of(user, vhost):
    channel = user.node.connect(user.name, "pässword", vhost).channel()
    channel.confirm_delivery()
    return channel


def everything(user, vhost, kind):
    """All that the user is told, by both paths. It is told of `kind`."""
    appears(user, kind, vhost)
    return json.dumps([user.read("findings"), user.read(f"findings/{vhost}")])


def test_a_dropped_message_shows_its_sender_and_key_only_to_those_who_may_know(api, vhost, user_with):
    sender, other, watcher = user_with(read=""), user_with(), user_with("monitoring")
    blind_watcher, topic_watcher = user_with("monitoring", read=""), user_with("monitoring")
    api.make(f"topic-permissions/{vhost}/{topic_watcher.name}", exchange="amq.topic", write="", read="^news")
    channel = channel_of(sender, vhost)

    def told(user):
        drop = lambda: publish(channel, 1, "card.4111", "amq.topic")  # noqa: E731
        text = json.dumps(appears(user, "unroutable", vhost, while_doing=drop))
        return sender.name in text, "127.0.0.1" in text, "card.4111" in text

    assert told(other) == (False, False, False)
    assert told(blind_watcher) == told(topic_watcher) == (True, True, False)
    assert told(sender) == told(watcher) == told(api) == (True, True, True)


def test_a_stuck_consumer_is_named_only_to_its_user_and_to_monitors(vhost, user_with):
    owner, other, watcher = user_with(), user_with(), user_with("monitoring")
    channel = channel_of(owner, vhost)
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("q", lambda *_: None, consumer_tag="payroll-7")
    publish(channel, 3)
    for user, named in ((other, False), (owner, True), (watcher, True)):
        text = everything(user, vhost, "stuck_consumer")
        assert ("payroll-7" in text, "127.0.0.1" in text) == (named, named)


def test_a_dead_letter_is_described_only_to_those_who_may_read_its_queue(api, vhost, channel, user_with):
    reader, other, watcher = (
        user_with(read="^dead$"),
        user_with(read="^mine"),
        user_with("monitoring", read=""),
    )
    channel.queue_declare("dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-message-ttl": 0}
    channel.queue_declare("payroll", arguments=arguments)
    publish(channel, 3, "payroll")
    assert "'payroll' (expired)" in everything(reader, vhost, "dead_letters")
    api.make(f"permissions/{vhost}/{reader.name}", configure="", write="", read="")
    for user in (reader, other, watcher):
        text = everything(user, vhost, "dead_letters")
        assert ("payroll" in text, "expired" in text) == (False, False)


def test_a_refused_publisher_is_shown_only_to_its_user_and_to_monitors(vhost, user_with):
    sender, other, watcher = user_with(), user_with(), user_with("monitoring")
    channel = channel_of(sender, vhost)
    channel.queue_declare("q", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})

    def be_refused():
        with pytest.raises(pika.exceptions.NackError):
            publish(channel, 1)

    for user in (sender, watcher):
        appears(user, "publishes_refused", vhost, while_doing=be_refused)
    assert not found(other, "publishes_refused")


def test_the_state_of_a_node_is_only_for_monitors(own_api, client_of):
    api = own_api(workers=1)
    api.make("users/app", password="secret", tags="management")
    api.make("permissions/%2F/app", configure=".*", write=".*", read=".*")
    app, store = client_of(api.node, auth=("app", "secret")), api.node.children()["msg_store_persistent"]
    channel = api.node.channel()
    channel.queue_declare("q", durable=True)
    assert (
        "disk alarm" not in appears(app, "no_consumer", while_doing=lambda: publish(channel, 20))["summary"]
    )
    publisher = api.node.wire(response="\0app\0secret")
    store.suspend()
    publisher.send(wire.publish("", "q", b"m" * (5 << 20), wire.PERSISTENT, chunk=100_000))
    appears(api, "unresponsive")
    appears(app, "flow")
    assert "msg_store" not in json.dumps(app.read("findings"))
    store.resume()
    api.node.ctl("set_disk_free_limit", "1000000GB")
    assert "iB free" in appears(api, "alarm")["summary"]
    assert appears(app, "alarm")["summary"] == f"Publishers are blocked by the disk alarm on {api.node.name}."
