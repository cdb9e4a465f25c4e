"""Decides which background job takes the next step."""

from typing import Final

from broker.native.batch import trim_allocator
from broker.store.directory import Role
from broker.store.engine import Engine
from broker.store.merging import Merger
from broker.store.trimming import Job, Trimmer, size_of

# These bound what recovery has to replay, and what the store holds in memory.
JOURNAL_SIZE_MAX: Final = 32 << 20
JOURNAL_RUNS_MAX: Final = 32768
JOURNALED_SIZE_MAX: Final = 4 << 20
# A reference in the journal pins its whole .rdq file, since merging sees only entries in segments.
BODY_FILES_MAX: Final = 8
# A trim costs as much for a log as for many entries. So while one of thousands of logs runs, the next
# journal may outgrow those bounds, and commits wait for a smaller share of it.
LOGS_PER_LEEWAY: Final = 4096
LEEWAY_MAX: Final = 4

REVIEW_SECONDS: Final = 1.0
IDLE_JOURNAL_SIZE_MAX: Final = 256 << 10


class Upkeep:
    def __init__(self, engine: Engine, replay_from: int, max_journal_entries: int) -> None:
        self._engine = engine
        self._max_journal_entries = max_journal_entries
        self.trimmer = Trimmer(engine, replay_from)
        self._merger = Merger(engine)
        self._trim: Job | None = None
        self._trim_at = 0.0
        self._leeway = 1.0
        self._merge: Job | None = None
        self._review_at: float | None = None
        self._held = self._measured_at_size = 0
        self._is_trim_wanted = bool(engine.directory.files or engine.directory.losses)
        self.has_news = True  # Set for each change, and cleared by each review.
        self._is_busy = False

    def abort(self) -> None:
        """After an error. Every job can start again from what is in memory."""
        self._trim = self._merge = None
        self._held = self._measured_at_size = 0
        self.has_news = True

    def want_checkpoint(self) -> None:
        self._is_trim_wanted = True

    def step(self, now: float) -> float | None:
        directory = self._engine.directory
        if directory.trash:
            directory.unlink_one()
        wait = self._step_job(now)
        return 0 if directory.trash else wait

    def _step_job(self, now: float) -> float | None:
        fullness = self._journal_fullness()
        if self._trim is None and (self._is_trim_wanted or fullness >= 1):
            self._trim = self.trimmer.trim(busy=self._is_busy or fullness >= 1)
            self._trim_at = now
            self._leeway = min(max(1, len(self._engine.index.journaled) / LOGS_PER_LEEWAY), LEEWAY_MAX)
            self._is_trim_wanted = False
            self._engine.bodies.files_started = 0
            self._held = self._measured_at_size = 0
            fullness = 0
        # Merging waits for a trim: replay must not bring back an entry's old place once its body has moved.
        if self._trim is not None:
            if now >= self._trim_at or fullness >= 1:
                pause = next(self._trim, None)
                # Keeping pace with the next journal bounds memory, and spreads the work evenly over commits.
                while pause is not None and self.trimmer.progress < min(fullness / self._leeway, 1):
                    pause = next(self._trim, None)
                self._trim_at = now + (pause or 0)
                if pause is None:
                    self._trim = None
            return self._trim_at - now
        if self._merge is not None:
            if next(self._merge, None) is None:
                self._merge = None
                self._is_trim_wanted = self._can_give_space_back()
            return 0
        return self._review(now)

    def _review(self, now: float) -> float | None:
        if self._review_at is None:
            if not self.has_news:
                return None
            self._review_at = now + REVIEW_SECONDS
        if now < self._review_at:
            return self._review_at - now
        was_busy, self._is_busy, self.has_news = self._is_busy, self.has_news, False
        self._engine.journal.commit({}, sync=True)
        self._engine.reserve.refill()
        if not (was_busy or self._is_busy or self._merger.has_postponed or self._can_give_space_back()):
            self._review_at = None
            self._engine.bodies.drop_cache()
            trim_allocator()
            return None
        self._review_at = now + REVIEW_SECONDS
        self._merge = self._merger.merge()
        return 0

    def _journal_fullness(self) -> float:
        """1 when the journal is due to be trimmed."""
        journal = self._engine.journal
        size = journal.size
        # If consumers keep up, most entries are settled by now and take no memory.
        if size - self._measured_at_size >= JOURNALED_SIZE_MAX // 4:
            self._held, self._measured_at_size = size_of(self._engine.index.journaled), size
        return max(
            journal.entries / self._max_journal_entries,
            journal.runs / JOURNAL_RUNS_MAX,
            size / JOURNAL_SIZE_MAX,
            (self._held + size - self._measured_at_size) / JOURNALED_SIZE_MAX,
            self._engine.bodies.files_started / BODY_FILES_MAX,
        )

    def _can_give_space_back(self) -> bool:
        engine = self._engine
        dead = self.trimmer.dead_files()
        if self._is_busy:
            return any(file not in (engine.segments.writer.file, engine.bodies.writer.file) for file in dead)
        journals = engine.directory.having(Role.JOURNAL)
        holds_bodies = bool(engine.index.journaled and engine.directory.having(Role.BODIES))
        return bool(dead) or holds_bodies or sum(file.size for file in journals) > IDLE_JOURNAL_SIZE_MAX
