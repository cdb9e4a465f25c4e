import pytest

from broker.access.principal import Principal
from broker.amqp import tables
from broker.amqp.errors import AccessRefused, NotAllowed, NotFound, PreconditionFailed, ResourceLocked
from broker.definitions.records import Binding, Exchange, Permission, Queue, TopicPermission, User
from broker.front import limits


class Token(Principal):
    """Rights that come with a login, and not from the definitions."""

    tags = ()

    def __init__(self, name, *rights):
        super().__init__(name)
        self._rights = rights

    @property
    def rights_id(self):
        return f"token {self._rights}"

    def may_enter(self, vhost):
        return True

    def may(self, vhost, right, name):
        return right in self._rights

    def may_use_topic(self, vhost, right, exchange, key):
        return True

    def limits_topics(self, vhost, exchange):
        return False


def test_a_second_declare_counts_and_a_different_one_is_refused(ann):
    ann.publish("q", b"1", b"2")
    ann.consume("q")
    assert ann.declare("q") == ("q", (0, 1))
    with pytest.raises(PreconditionFailed, match="inequivalent arg 'auto_delete'"):
        ann.declare("q", auto_delete=True)


def test_only_the_broker_gives_a_queue_a_reserved_name(ann):
    name, _ = ann.declare("")
    assert name.startswith("amq.gen-")
    with pytest.raises(AccessRefused, match="reserved prefix"):
        ann.declare("amq.mine")


def test_an_exclusive_queue_is_locked_to_others_and_goes_with_its_client(worker, ann):
    owner = worker.connect()
    owner.declare("own", exclusive_to=owner.client.id)
    for act in (ann.client.look_up_queue, ann.client.purge_queue, ann.client.delete_queue):
        with pytest.raises(ResourceLocked):
            worker.run(act("own"))
    worker.run(owner.client.release())
    with pytest.raises(NotFound):
        ann.count("own")


def test_purge_and_delete_say_how_many_messages_went(worker, ann):
    ann.publish("q", b"1", b"2")
    assert worker.run(ann.client.purge_queue("q")) == 2
    ann.publish("q", b"3")
    with pytest.raises(PreconditionFailed, match="not empty"):
        worker.run(ann.client.delete_queue("q", if_empty=True))
    assert [worker.run(ann.client.delete_queue("q")) for _ in range(2)] == [1, 0]


def test_a_binding_routes_until_it_is_taken_away(worker, ann):
    exchange, binding = Exchange("/", "x", "direct"), Binding("/", "x", "queue", "q", b"k")
    assert [worker.run(ann.client.declare_exchange(exchange)) for _ in range(2)] == [True, False]
    worker.run(ann.client.bind(binding))
    ann.publish("k", b"routed", exchange="x")
    worker.run(ann.client.unbind(binding))
    ann.publish("k", b"dropped", exchange="x")
    assert ann.consume("q").bodies == [b"routed"]


def test_passing_messages_on_needs_the_right_to_write_where_they_go(worker, ann):
    worker.put(Permission("/", "ann", ".*", "^mine$", ".*"))
    onward = tables.encode({"alternate-exchange": "theirs"})
    with pytest.raises(AccessRefused, match="write access to exchange 'theirs'"):
        worker.run(ann.client.declare_exchange(Exchange("/", "x", "direct", arguments=onward)))
    with pytest.raises(AccessRefused, match="write access to exchange 'theirs'"):
        ann.declare("source", {"x-dead-letter-exchange": "theirs"})
    assert ann.declare("source", {"x-dead-letter-exchange": "mine"})[0] == "source"


def test_a_topic_permission_limits_the_keys_that_are_bound_and_published(worker, ann):
    worker.put(Exchange("/", "t", "topic"), TopicPermission("/", "ann", "t", "^{username}", "^{username}"))
    worker.run(ann.client.bind(Binding("/", "t", "queue", "q", b"ann.#")))
    with pytest.raises(AccessRefused, match="read access to topic '#'"):
        worker.run(ann.client.bind(Binding("/", "t", "queue", "q", b"#")))
    ann.publish("ann.1", b"", exchange="t")
    with pytest.raises(AccessRefused, match=r"write access to topic 'bob\.1'"):
        ann.publish("bob.1", b"", exchange="t")
    assert ann.count("q") == 1


def test_two_logins_under_one_name_do_not_share_a_remembered_route(worker, ann):
    writer, reader = worker.connect(Token("ann", "write")), worker.connect(Token("ann", "read"))
    for client in (ann, writer, writer):
        client.publish("q", b"")
    with pytest.raises(AccessRefused):
        reader.publish("q", b"")
    with pytest.raises(AccessRefused):
        worker.run(reader.client.ensure_queue(Queue("/", "another")))
    assert len(reader.consume("q").bodies) == 3


def test_a_user_gets_no_more_connections_or_channels_than_their_limits(worker):
    worker.put(User("ann", limits={"max-connections": 1, "max-channels": 1}))
    first = worker.connect().client
    worker.run(limits.require_room_for_connection(first))
    worker.run(limits.require_room_for_channel(first))
    second = worker.connect().client
    with pytest.raises(NotAllowed, match=r"user connection limit \(1\)"):
        worker.run(limits.require_room_for_connection(second))
    with pytest.raises(NotAllowed, match=r"user limit of \(1\)"):
        worker.run(limits.require_room_for_channel(second))
