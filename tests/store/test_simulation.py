import pytest

from tests.store.simulation import BrokenPromise, Simulation

# Some syncs matter only in an order of events that a random mix seldom brings.
SCRIPTS = {
    "journal in StoreService._save": ["publish", "settle", "barrier", "step"] * 3,
    "journal in Trimmer._checkpoint": (
        ["publish"] * 3 + ["step", "publish", "publish", "drain"] + ["step"] * 4
    )
    * 2,
    "journal in StoreService._save_changes": ["publish", "fill_disk", "publish", "drain", "barrier", "step"],
    "journal in Trimmer.trim": ["publish", "publish", "settle", "step", "barrier", "step"] * 4,
    "journal in Upkeep._review": ["publish", "rest", "settle", "rest"] * 3,
    "journal in sync_journals": ["publish", "step", "settle", "step", "crash", "barrier", "step"] * 3,
}
SYNCS = [
    *SCRIPTS,
    "checkpoint in write_checkpoint",
    "idx in Segments.write",
    "journal in Engine.save_arrived",
    "rdq in Bodies._add",
    "rdq in Bodies.save",
    "name of checkpoint",
    "name of idx",
    "name of journal",
    "name of rdq",
    "parent",
]


@pytest.mark.parametrize("seed", range(10))
def test_no_crash_loses_a_confirmed_message_or_delivers_a_corrupt_one(seed):
    simulation = Simulation(seed).run()
    assert simulation.crashes > 50
    assert simulation.faults.sync_sites <= {*SYNCS, "tally in TallyFile.write"}  # No promise rests on that.


def test_crashes_reach_merging_recovery_and_repair():
    missing = {"Merger._merge_index", "Merger._move_bodies", "sync_journals", "Trimmer.free_space"}
    for seed in range(40):
        missing -= Simulation(seed).run().crashed_in
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize("sync", SYNCS)
def test_removing_any_sync_breaks_a_promise(sync):
    for seed in range(100):
        try:
            Simulation(seed, ignored_sync=sync).run(SCRIPTS.get(sync))
        except BrokenPromise:
            Simulation(seed).run(SCRIPTS.get(sync))
            return
    pytest.fail(f"the simulation passes without the sync of {sync}")
