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
        self._merge: Job | None = None
        self._review_at: float | None = None
        self._measure_at_size = JOURNALED_SIZE_MAX
        self._is_trim_wanted = bool(engine.directory.files)
        self.has_news = True  # Set for each change, and cleared by each review.
        self._is_busy = False

    def abort(self) -> None:
        """After an error. Every job can start again from what is in memory."""
        self._trim = self._merge = None
        self.has_news = True

    def step(self, now: float) -> float | None:
        if self._trim is not None and self._is_journal_full():
            # Falling further behind would cost memory without bound, so publishers have to wait.
            for _ in self._trim:
                pass
            self._trim = None
        if self._trim is None and (self._is_trim_wanted or self._is_journal_full()):
            self._trim = self.trimmer.trim(busy=self._is_busy or self._is_journal_full())
            self._trim_at = now
            self._is_trim_wanted = False
            self._measure_at_size = JOURNALED_SIZE_MAX
        if self._trim is not None:
            # Merging waits: replay must not bring back an entry's old place once its body has moved.
            if now >= self._trim_at:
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

    def _is_journal_full(self) -> bool:
        journal = self._engine.journal
        size = journal.size
        if journal.entries >= self._max_journal_entries or journal.runs >= JOURNAL_RUNS_MAX:
            return True
        if size >= self._measure_at_size:
            # Most entries are settled by now if consumers keep up, and then they take no memory.
            held = size_of(self._engine.index.journaled)
            if held > JOURNALED_SIZE_MAX * 3 // 4:
                return True
            self._measure_at_size = size + JOURNALED_SIZE_MAX - held
        return size >= JOURNAL_SIZE_MAX

    def _can_give_space_back(self) -> bool:
        engine = self._engine
        dead = self.trimmer.dead_files()
        if self._is_busy:
            return any(file not in (engine.segments.writer.file, engine.bodies.writer.file) for file in dead)
        journals = engine.directory.having(Role.JOURNAL)
        # Merging sees only entries in segments, so references must not stay in the journal.
        holds_bodies = bool(engine.index.journaled and engine.directory.having(Role.BODIES))
        return bool(dead) or holds_bodies or sum(file.size for file in journals) > IDLE_JOURNAL_SIZE_MAX
