import psutil
import pytest

from broker.ipc.store_protocol import ToStore, log_id
from broker.native.batch import ALL, message_memory
from broker.store.directory import READ_DESCRIPTORS_MAX
from broker.store.trimming import LOGS_PER_STEP
from broker.store.upkeep import JOURNAL_SIZE_MAX, JOURNALED_SIZE_MAX
from tests.store.client import batch_of, body_for

LOG = log_id(1, 0)
DATA = (".idx", ".rdq")
KIB, MIB = 1 << 10, 1 << 20


def fill(client, count, size, log=LOG):
    bodies = {}
    for first in range(0, count, 100):
        bodies |= client.publish(log, range(first, first + 100), size)
        client.step()
    client.rest()
    return bodies


def fan_out(client, queues, bodies, first=0):
    batch = batch_of(bodies)
    for queue in queues:
        client.append(log_id(queue, 0), first, batch)
        client.store.commit()


@pytest.mark.parametrize(("size", "suffix"), [(4092, ".idx"), (4093, ".rdq")])
def test_embedding_is_decided_by_body_and_properties(start, size, suffix):
    client = start(max_journal_entries=1)
    (body,) = client.publish(LOG, range(1), size).values()
    client.rest()
    assert [
        path.suffix for path in client.files(".idx") + client.files(".rdq") if body in path.read_bytes()
    ] == [suffix]


@pytest.mark.parametrize(("size", "suffix"), [(1000, ".idx"), (5000, ".rdq")])
def test_files_keep_to_the_size_limit(start, size, suffix):
    client = start(file_size_limit=64 * KIB)
    fill(client, 1000, size)
    assert len(client.files(suffix)) > 7
    assert max(path.stat().st_size for path in client.files(suffix)) < 2 * 64 * KIB + 2 * size


def test_segments_are_written_after_max_journal_entries(start):
    client = start(max_journal_entries=50)
    client.publish(LOG, range(49))
    client.rest()
    assert not client.files(".idx")
    client.publish(LOG, range(49, 50))
    client.rest()
    assert client.files(".idx")


def test_a_body_in_many_queues_is_stored_once_until_the_last_lets_go(start):
    client = start(file_size_limit=64 * KIB)
    bodies = [body_for(index, 50 * KIB) for index in range(20)]
    fan_out(client, range(10), bodies)
    client.rest()
    assert client.disk_usage(".rdq") < 1.1 * 20 * 50 * KIB

    for queue in range(9):
        client.change(ToStore.DELETE, queue)
    client.rest()
    client.restart()
    assert list(client.contents(log_id(9, 0)).values()) == bodies
    client.change(ToStore.DELETE, 9)
    client.rest()
    assert client.disk_usage(*DATA) == 0


@pytest.mark.parametrize("size", [1000, 5000])
def test_space_comes_back_after_a_drain(start, size):
    client = start(file_size_limit=MIB)
    client.rest()
    empty = client.disk_usage()
    fill(client, 4000, size)
    client.settle(LOG, (0, ALL))
    client.rest()
    statistics = client.store.statistics()
    assert client.disk_usage() <= empty + 16 * KIB
    assert (statistics.live_bytes, statistics.garbage_bytes, statistics.files) == (0, 0, len(client.files()))


@pytest.mark.parametrize("size", [1000, 5000])
@pytest.mark.parametrize("spacing", [100, 4000])
def test_old_unacked_messages_do_not_pin_the_disk(start, size, spacing):
    client = start(file_size_limit=MIB)
    bodies = fill(client, 4000, size)
    client.set_returns(LOG, {0: 5})
    client.settle(LOG, *[(index + 1, index + spacing) for index in range(0, 4000, spacing)])
    client.rest()
    kept = {index: bodies[index] for index in range(0, 4000, spacing)}
    assert client.disk_usage(*DATA) < 2 * len(kept) * size + 300 * KIB
    client.restart()
    assert client.contents(LOG) == kept
    assert client.read_all(LOG).entry().returns == 5


@pytest.mark.parametrize("size", [4000, 40_000])
def test_stragglers_do_not_pin_the_disk_of_a_store_that_never_rests(start, size):
    client = start(durable=False, file_size_limit=MIB, max_journal_entries=3000)
    count, kept = 400_000 // size, {}
    for first in range(0, 300 * count, count):
        kept[first] = body_for(first, size)
        client.append(LOG, first, batch_of([kept[first]] * count))
        client.store.commit()
        client.settle(LOG, (first + 1, ALL))
        for step in range(4):
            client.store.work(first / count / 20 + step / 100)
    assert client.disk_usage(*DATA) < 40 * MIB
    assert client.contents(LOG) == kept


def test_a_widely_shared_body_is_merged_as_one_copy(start):
    client = start()
    bodies = [body_for(index, 50 * KIB) for index in range(20)]
    fan_out(client, range(200), bodies)
    client.rest()
    for queue in range(200):
        client.settle(log_id(queue, 0), (1, ALL))
    client.rest()
    assert client.disk_usage(".rdq") < 60 * KIB
    client.restart()
    assert all(client.contents(log_id(queue, 0)) == {0: bodies[0]} for queue in range(200))


def test_a_file_that_is_mostly_live_is_not_merged(start):
    client = start()
    fill(client, 1000, 5000)
    before = client.files(".rdq")
    client.settle(LOG, (0, 400))
    client.rest()
    assert client.files(".rdq") == before


def test_recent_bodies_are_read_from_the_cache(start):
    client = start()
    bodies = client.publish(LOG, range(10), 5000)
    client.files(".rdq")[0].write_bytes(b"")
    assert client.contents(LOG) == bodies


def test_messages_that_are_settled_soon_bound_the_journal_and_skip_the_segments(start):
    client = start(durable=False, max_journal_entries=10**9)
    batch = batch_of([bytes(4000)] * 100)
    for first in range(0, 30_000, 100):
        client.append(LOG, first, batch)
        client.settle(LOG, (0, first))
        client.store.commit()
        client.store.work(first / 1e5)
        assert client.disk_usage(".journal") < 2.2 * JOURNAL_SIZE_MAX
    assert client.store.statistics().bytes_written < 1.05 * 30_000 * 4100


@pytest.mark.parametrize("size", [100, 3000, 5000])
def test_memory_does_not_grow_with_the_backlog(start, size):
    client = start(durable=False)
    before, count = message_memory(), 2 * MIB // (size + 100)
    for first in range(0, 30 * count, count):
        client.append(LOG, first, batch_of([bytes(size)] * count))
        client.step()
        assert message_memory() - before < 4 * JOURNALED_SIZE_MAX
    assert client.open(1)[LOG].messages == 30 * count


def test_thousands_of_queues_share_a_few_files(start):
    client = start(max_journal_entries=1000)
    for queue in range(5000):
        client.append(log_id(queue, 0), 0, batch_of([body_for(queue, 100)]))
    client.rest()
    assert len(client.files()) < 10
    assert client.store.statistics().syncs < 100
    client.restart()
    assert all(client.contents(log_id(queue, 0)) == {0: body_for(queue, 100)} for queue in range(5000))


def test_a_slow_queue_does_not_grow_the_checkpoint(start):
    client = start(durable=False, max_journal_entries=1)
    bodies = {}
    for index in range(500):
        bodies |= client.publish(LOG, range(index, index + 1))
        client.rest()
    assert client.disk_usage(".checkpoint") <= 4 * KIB
    assert client.contents(LOG) == bodies


def test_open_files_are_bounded(start):
    client = start(durable=False, file_size_limit=1)
    bodies = fill(client, 300, 5000)
    client.restart()
    assert client.contents(LOG) == bodies
    held = [file for file in psutil.Process().open_files() if file.path.startswith(str(client.directory))]
    assert len(client.files()) > 300
    assert len(held) <= READ_DESCRIPTORS_MAX + 3


def test_recovery_reads_no_backlog(start):
    client = start()
    fill(client, 10_000, 1000)
    before = psutil.Process().io_counters().read_chars
    client.restart()
    assert client.open(1)[LOG].messages == 10_000
    assert psutil.Process().io_counters().read_chars - before < 512 * KIB


def test_a_trim_of_thousands_of_queues_is_spread_over_the_commits_that_follow(start):
    client = start(durable=False, max_journal_entries=16_000)
    message, steps = batch_of([b"x"]), []
    for turn in range(64):
        for queue in range(turn % 16 * 1000, turn % 16 * 1000 + 1000):
            client.append(log_id(queue, 0), turn, message)
        client.store.commit()
        before = len(client.store._engine.index.outgoing)
        client.step()
        steps.append(before - len(client.store._engine.index.outgoing))
    assert 0 < max(steps) <= 3 * LOGS_PER_STEP
    assert list(client.contents(log_id(0, 0))) == [0, 16, 32, 48]
