"""A start counts what missing files held. The simulation shows that no crash passes for that."""

import random
import shutil

import pytest

from broker.ipc.store_protocol import ToStore, log_id
from broker.store.errors import StoreIncomplete
from tests.store.client import Client
from tests.store.test_damage import snapshot

ONE, TWO = log_id(1, 0), log_id(2, 0)
OPTIONS = {"embed_below": 200, "file_size_limit": 8192}


@pytest.fixture
def client(tmp_path):
    """Queue 1 has 10 small messages in the index and 7 in the journal. Queue 2 has 60 large ones in
    three .rdq files. The journal also acknowledges 30 more of queue 1."""
    client = Client(tmp_path / "store", **OPTIONS)
    client.publish(ONE, range(40), 40)
    client.publish(TWO, range(60), 300)
    client.rest()
    client.publish(ONE, range(40, 47), 40)
    client.settle(ONE, (5, 35))
    client.store.commit()
    return client


def reopened(client, **options):
    return Client(client.directory, **OPTIONS | options)


def refusal(client, **options):
    with pytest.raises(StoreIncomplete) as refused:
        reopened(client, **options)
    return refused.value.losses


def tally_of(client):
    return client.directory.with_suffix(".tally")


def tolerate(losses):
    return True


def let_the_tally_catch_up(client):
    client.store.work(client.now + 0.3)


@pytest.mark.parametrize("cleanly", [True, False])
def test_without_its_journal_the_store_refuses_and_changes_nothing(client, cleanly):
    client.store.close() if cleanly else let_the_tally_catch_up(client)
    (journal,) = client.files(".journal")
    kept = journal.read_bytes()
    journal.unlink()
    before = snapshot(client.directory), tally_of(client).read_bytes()

    losses = refusal(client)

    assert (losses.queues, losses.files, losses.is_exact) == (
        {1: 7},
        [f"{journal.name[:8]}.journal"],
        cleanly,
    )
    assert (snapshot(client.directory), tally_of(client).read_bytes()) == before
    journal.write_bytes(kept)
    assert not reopened(client).store.losses


@pytest.mark.parametrize("cleanly", [True, False])
def test_without_its_directory_the_store_refuses_and_makes_none(client, cleanly):
    client.store.close() if cleanly else let_the_tally_catch_up(client)
    shutil.rmtree(client.directory)
    losses = refusal(client)
    assert (losses.queues, losses.files, losses.is_exact) == ({1: 17, 2: 60}, ["store"], cleanly)
    assert not client.directory.exists()


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"torn")])
def test_without_a_tally_a_missing_journal_is_noticed_but_not_counted(client, harm):
    client.store.close()
    harm(tally_of(client))
    assert not reopened(client).store.losses
    for journal in client.files(".journal"):
        journal.unlink()
    losses = refusal(client)
    assert (losses.queues, losses.is_exact) == ({}, False)


def test_a_stop_in_the_middle_of_a_trim_counts_what_it_had_written(tmp_path):
    client = Client(tmp_path / "store", max_journal_entries=300)
    for queue in range(300):
        client.publish(log_id(queue, 0), range(1))
    client.work_until(lambda: client.files(".idx"))
    assert not client.files(".checkpoint")
    client.store.close()
    client.files(".journal")[0].unlink()
    client.files(".idx")[0].unlink()
    assert refusal(client).queues == dict.fromkeys(range(300), 1)


@pytest.mark.parametrize("suffix", [".idx", ".rdq", ".journal"])
@pytest.mark.parametrize("kept", [None, 0, 16, 152, 1000, 5000])
def test_a_start_counts_exactly_what_a_missing_or_short_file_held(client, suffix, kept):
    held = {1: set(client.contents(ONE)), 2: set(client.contents(TWO))}
    client.store.close()
    path = client.files(suffix)[0]
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])

    after = reopened(client, may_lack_journal=tolerate)

    counted = dict(after.store.losses.queues)
    missing = {queue: len(held[queue] - set(after.contents(log_id(queue, 0)))) for queue in held}
    assert counted == {queue: count for queue, count in missing.items() if count}
    assert counted or (suffix == ".journal" and kept >= 1000)
    assert after.store.losses.queues == counted
    assert after.store.losses.is_exact


def test_the_messages_of_a_deleted_queue_are_no_loss(client):
    client.store.close()
    for path in client.files(".rdq"):
        path.unlink()
    assert not reopened(client, live_queues={1}).store.losses


def test_a_lost_checkpoint_is_a_loss_only_with_an_index_file(client):
    client.store.close()
    client.files(".checkpoint")[0].unlink()
    assert not reopened(client).store.losses
    for path in client.files(".idx"):
        path.unlink()
    assert reopened(client).store.losses.queues == {1: 10, 2: 60}


@pytest.mark.parametrize("steps", range(6))
def test_a_loss_is_counted_once_however_soon_the_store_is_killed(client, steps):
    client.store.close()
    client.files(".journal")[0].unlink()
    client.files(".rdq")[0].unlink()
    first = reopened(client, may_lack_journal=tolerate)
    expected = dict(first.store.losses.queues)
    for _ in range(steps):
        first.step()
    assert reopened(client, may_lack_journal=tolerate).store.losses.queues == expected == {1: 7, 2: 23}


def test_a_loss_is_reported_by_every_start_until_it_is_accepted(client):
    client.store.close()
    client.files(".rdq")[-1].unlink()
    client = reopened(client)
    for _ in range(2):
        client.change(ToStore.DELETE, 2)
        client.rest()
        client.restart()
        assert client.store.losses.queues == {2: 14}
    accepted = client.store.accept_losses()
    client.work_until(lambda: accepted.done)
    assert not reopened(client).store.losses


def test_damage_that_a_read_finds_is_kept_as_a_loss(client):
    client.restart()
    path = client.files(".rdq")[0]
    data = path.read_bytes()
    path.write_bytes(data[:100] + b"?" + data[101:])
    assert len(client.contents(TWO)) == 59
    client.rest()
    assert reopened(client).store.losses.queues == {2: 1}


@pytest.mark.parametrize("seed", [*range(25), 398, 865])  # The last two copy half a block of an .rdq file.
def test_a_slow_copy_of_a_live_store_is_whole_or_says_that_it_is_not(tmp_path, seed):
    chance = random.Random(seed)
    live = Client(tmp_path / "live" / "store", max_journal_entries=chance.choice([30, 300]), **OPTIONS)
    published, settled = 0, 0

    def work():
        nonlocal published, settled
        for _ in range(chance.choice([0, 0, 1, 6])):
            live.publish(ONE, range(published, published + 8), chance.choice([40, 300]))
            published += 8
            settled += chance.randrange(6)
            live.settle(ONE, (0, settled))
            live.step()
            live.step()

    while published < 100:
        work()
    owed_below, copy = published, tmp_path / "copy" / "store"
    copy.mkdir(parents=True)
    listed = [tally_of(live), *live.files()]
    for path in chance.sample(listed, len(listed)):
        if path.exists():
            shutil.copy(path, copy.parent if path == tally_of(live) else copy)
        work()
    live.store.close()

    restored = Client(copy, may_lack_journal=tolerate, **OPTIONS)
    noticed = bool(restored.store.losses)
    held = set(restored.contents(ONE))
    restored.store.close()
    assert noticed or (held >= set(range(settled, owed_below)) and not restored.store.losses)


def test_a_body_file_that_is_put_back_too_late_hides_no_other_file(client):
    client.publish(TWO, range(60, 90), 300)
    client.store.close()
    path = client.files()[-1]
    kept = path.read_bytes()
    path.unlink()
    client = reopened(client)
    assert path.suffix == ".rdq"
    assert not [file for file in client.files() if file.name[:8] == path.name[:8]]
    client.rest()
    held = client.contents(TWO)
    path.write_bytes(kept)
    client.restart()
    assert client.contents(TWO) == held
