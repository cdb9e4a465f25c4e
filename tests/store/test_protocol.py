import pytest

from broker.ipc.store_protocol import ToStore, log_id
from broker.native.batch import ALL, IN_PERSISTENT, IN_TRANSIENT, REDELIVERED, Batch
from tests.store.client import ENQUEUED_MS, EPOCH, batch_of, bodies_of

LOG = log_id(1, 0)
SMALL, LARGE = 100, 5000


@pytest.fixture(params=[SMALL, LARGE])
def size(request):
    return request.param


@pytest.fixture(params=["journal", "segments", "recovered journal", "recovered segments"])
def place(request):
    return request.param


@pytest.fixture
def client(start, place):
    return start(max_journal_entries=1 if "segments" in place else 100_000)


def put_away(client, place):
    client.store.commit()
    if "segments" in place:
        client.rest()
        assert client.files(".idx")
    if "recovered" in place:
        client.restart()


@pytest.mark.parametrize(("durable", "flag"), [(True, IN_PERSISTENT), (False, IN_TRANSIENT)])
def test_an_entry_comes_back_whole(client, place, size, durable, flag):
    client.restart(durable=durable)
    sent = batch_of([b"x" * size])
    sent.stamp(41, EPOCH, ENQUEUED_MS)
    sent.mark(REDELIVERED, returns=3)
    expected, envelope = sent.entry()._replace(flags=flag), sent.envelope()
    client.change(ToStore.APPEND, LOG, entries=sent)
    assert not sent
    put_away(client, place)

    found = client.read_all(LOG)
    assert (found.entry(), found.envelope(), found.body()) == (expected, envelope, b"x" * size)


def test_settled_entries_are_gone_and_the_summary_follows(client, place, size):
    bodies = client.publish(LOG, range(16370, 16400), size)
    put_away(client, place)
    client.settle(LOG, (16390, 16391), (0, 16372), (16383, 16385), (16399, ALL))
    put_away(client, place)

    for index in (16370, 16371, 16383, 16384, 16390, 16399):
        del bodies[index]
    summary = client.open(1)[LOG]
    assert client.contents(LOG) == bodies
    assert summary.end >= 16399
    assert summary[1:] == (24, batch_of(bodies.values()).size, 24 * size)


def test_reads_keep_to_their_range_and_limits(client, place, size):
    client.publish(LOG, range(10, 30), size)
    put_away(client, place)

    def read(*arguments, **limits):
        entries, following = client.read(LOG, *arguments, **limits)
        return list(bodies_of(entries)), following

    assert read(0, 12) == ([10, 11], 12)
    assert read(12, 99, count=3) == ([12, 13, 14], 15)
    assert read(15, 99, size=batch_of([bytes(size)]).size + 1) == ([15, 16], 17)
    assert read(11, 99, size=0) == ([11], 12)
    assert read(28, 99) == ([28, 29], 99)
    assert read(30, 99) == ([], 99)


def test_entries_appended_out_of_order_are_read_in_order(client, place):
    bodies = {}
    for indexes in (range(40000, 40005), range(20, 25), range(5, 10), range(12, 13)):
        bodies |= client.publish(LOG, indexes)
        put_away(client, place)
    assert client.contents(LOG, count=2) == client.contents(LOG) == bodies


def test_a_repeated_append_is_stored_once(client, place, size):
    client.publish(LOG, range(10), size)
    put_away(client, place)
    bodies = client.publish(LOG, range(15), size)
    put_away(client, place)
    assert client.contents(LOG) == bodies
    assert client.open(1)[LOG].messages == 15


def test_return_counts_come_back(client, place):
    client.publish(LOG, range(4))
    put_away(client, place)
    client.set_returns(LOG, {3: 100_000, 1: 2, 9: 1})
    put_away(client, place)
    found = client.read_all(LOG)
    assert [found.entry(position).returns for position in range(4)] == [0, 2, 0, 65535]


def test_deleting_a_queue_removes_all_its_lanes_and_no_other(client, place):
    for log in (log_id(1, 0), log_id(1, 255), log_id(2, 0)):
        client.publish(log, range(3))
    put_away(client, place)
    assert list(client.open(1)) == [log_id(1, 0), log_id(1, 255)]
    client.change(ToStore.DELETE, 1)
    put_away(client, place)
    assert client.open(1) == {}
    assert client.contents(log_id(1, 255)) == {}
    assert len(client.contents(log_id(2, 0))) == 3


def test_queues_that_are_not_live_are_deleted_for_good(client, place):
    client.publish(log_id(1, 0), range(3))
    client.publish(log_id(2, 0), range(3))
    put_away(client, place)
    client.restart(live_queues={2})
    client.restart(live_queues=None)
    assert client.open(1) == {}
    assert client.open(2)[log_id(2, 0)].messages == 3


def test_a_read_sees_changes_that_are_not_safe_yet(start, size):
    client = start()
    client.append(LOG, 0, batch_of([bytes(size)] * 3))
    client.settle(LOG, (1, 2))
    assert list(client.contents(LOG)) == [0, 2]
    assert client.safe == 0


def test_one_commit_for_many_queues_takes_two_syncs(start):
    client = start()
    client.publish(LOG, range(1), LARGE)
    before = client.store.statistics().syncs
    for queue in range(2, 100):
        client.append(log_id(queue, 0), 0, batch_of([bytes(SMALL), bytes(LARGE)]))
    client.store.commit()
    assert client.safe == client.sequence
    assert client.store.statistics().syncs - before == 2


def test_settles_are_synced_only_for_a_barrier(start):
    client = start()
    client.publish(LOG, range(3))
    before = client.store.statistics().syncs
    client.settle(LOG, (0, 1))
    client.store.commit()
    assert (client.safe, client.store.statistics().syncs) == (client.sequence, before)
    client.change(ToStore.BARRIER)
    client.store.commit()
    assert (client.safe, client.store.statistics().syncs) == (client.sequence, before + 1)


def test_the_transient_store_never_syncs(start):
    client = start(durable=False, max_journal_entries=1)
    client.publish(LOG, range(10), LARGE)
    client.change(ToStore.BARRIER)
    client.rest()
    assert (client.safe, client.store.statistics().syncs) == (client.sequence, 0)


def test_an_entry_settled_before_its_commit_is_never_written(start):
    client = start()
    client.append(LOG, 0, batch_of([bytes(LARGE)]))
    client.settle(LOG, (0, 1))
    client.store.commit()
    assert (client.safe, client.store.statistics().entries_written) == (2, 0)


def test_a_forgotten_worker_gets_no_reply_and_its_entries_are_kept(start):
    client = start()
    client.append(LOG, 0, batch_of([b"body"]))
    client.store.forget(client)
    client.rest()
    client.restart()
    assert (client.safe, client.contents(LOG)) == (0, {0: b"body"})


@pytest.mark.parametrize("embed_below", [0, 1 << 30])
def test_empty_and_huge_messages_survive(start, embed_below):
    client = start(embed_below=embed_below, file_size_limit=1 << 20)
    bodies = [b"", bytes(range(256)) * 40_000, b"last"]
    client.append(LOG, 0, batch_of(bodies))
    client.restart()
    assert list(client.contents(LOG).values()) == bodies
    client.rest()
    client.restart()
    assert list(client.contents(LOG).values()) == bodies


@pytest.mark.parametrize(
    ("operation", "payload"),
    [(ToStore.SETTLE, b"odd"), (ToStore.RETURNS, b"odd"), (ToStore.READ, b""), (99, b"")],
)
def test_a_malformed_record_is_refused(start, operation, payload):
    client = start()
    with pytest.raises(ValueError, match=r"bytes|no operation"):
        client.store.handle(client, operation, 1, LOG, 0, 1, payload, Batch())


def test_entries_without_rising_indexes_are_refused(start):
    client = start()
    with pytest.raises(ValueError, match="rising indexes"):
        client.change(ToStore.APPEND, LOG, entries=batch_of([b"a", b"b"]))
    assert client.contents(LOG) == {}
