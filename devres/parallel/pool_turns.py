"""Lets a pool's threads take turns, for as long as that is measured to be faster.

torch drops the GIL around every operation. Where operations are tiny, or only launch a kernel,
threads then spend longer waking each other than working, and several are slower than one. So one
thread keeps the turn until it has to wait, for a batch or for its device, and the devices still
work at once. That would ruin batches that compute or wait on the host, and only a trial can tell
the two kinds apart.

Threads update the counts without a lock. A race can only spoil one measurement.
"""

import resource
import threading
import time
from typing import NamedTuple

# Turns are tried if threads have had to wait at least this often.
_MOST_SECONDS_BETWEEN_WAITS = 50e-6
# A batch that keeps the turn for this much longer than is usual may be waiting for another batch.
_PATIENCE_SECONDS = 0.02
# A round is the number of batches over which the pace without turns is measured.
_LEAST_ROUND, _ROUND_PER_THREAD = 16, 2
# How far turns may fall behind that pace, in batches: at first, and once they have been ahead.
_FIRST_CREDIT, _MOST_CREDIT = 4, 64
# In rounds: how long turns last, and the pause after they lose, which grows if they lose again.
_STAY, _FIRST_PAUSE, _LONGEST_PAUSE = 32, 4, 256
# The batches may change, and leave turns ahead of a pace that no longer applies. So turns also end
# after this long, and a pace that changes by this factor ends turns or a pause early.
_STAY_SECONDS, _SIGN_OF_CHANGE = 1.0, 2
# Both limits double with each stay that runs its course, since measuring without turns is slow.
_MOST_STRETCH = 8


class Reading(NamedTuple):
    wall: float
    cpu: float
    waits: int


def read_clocks() -> Reading:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return Reading(time.perf_counter(), usage.ru_utime + usage.ru_stime, usage.ru_nvcsw)


class Turns:
    """A thread calls `take` before each batch, `count` after it, and `give_up` before it waits."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._round = max(_LEAST_ROUND, _ROUND_PER_THREAD * threads)
        self._turn, self._next_in_line = threading.Lock(), threading.Lock()
        self._holder: int | None = None
        self._finished = 0
        self.are_taken = False
        self._free_pace = self._pace_in_turns = self._credit = self._seconds_left = 0.0
        self._pause = self._next_trial = self._end_of_stay = 0
        self._stretch = 1
        self.restart_clocks()

    def restart_clocks(self) -> None:
        """Begin a round, as after a time without work."""
        self._start, self._finished_at_start = read_clocks(), self._finished
        self._latest = self._start.wall

    def take(self) -> None:
        """Wait for the turn, if turns are taken. They end if batches stop finishing."""
        if self.are_taken and self._holder != threading.get_ident():
            with self._next_in_line:  # the others sleep, since waking up takes the GIL
                while self.are_taken:
                    finished = self._finished
                    if self._turn.acquire(timeout=_PATIENCE_SECONDS + 2 * self._free_pace):
                        self._holder = threading.get_ident()
                        break
                    if finished == self._finished:
                        self._end_turns(lost=True)
        if not self.are_taken:
            self.give_up()

    def give_up(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            self._turn.release()

    def count(self) -> None:
        self._finished += 1
        if self.are_taken:
            self._review_turns()
        elif self._threads > 1 and self._finished - self._finished_at_start >= self._round:
            self._review_round()

    def _review_round(self) -> None:
        start, count = self._start, self._finished - self._finished_at_start
        self.restart_clocks()
        wall, cpu, waits = (now - then for now, then in zip(self._start, start, strict=True))
        is_thrashing = waits * _MOST_SECONDS_BETWEEN_WAITS >= max(wall, cpu)
        is_due = (
            self._finished >= self._next_trial or wall > _SIGN_OF_CHANGE * self._free_pace * count
        )
        if is_thrashing and is_due and wall > 0 and count > 0:
            # The batches under way tend to finish together, perhaps not for a while.
            self._free_pace, self._credit = wall / count, max(_FIRST_CREDIT, self._threads)
            self._end_of_stay = self._finished + self._stretch * _STAY * self._round
            self._seconds_left = self._stretch * _STAY_SECONDS
            self.are_taken = True

    def _review_turns(self) -> None:
        previous, self._latest = self._latest, time.perf_counter()
        gain = 1 - (self._latest - previous) / self._free_pace
        self._credit = min(_MOST_CREDIT, self._credit + gain)
        if self._credit == _MOST_CREDIT:
            self._pause = 0
        self._seconds_left -= self._latest - previous
        if self._credit < 0 or self._have_batches_changed():
            self._end_turns(lost=self._credit < 0)
        elif self._finished >= self._end_of_stay or self._seconds_left < 0:
            self._end_turns(lost=False, stretch=min(_MOST_STRETCH, 2 * self._stretch))

    def _have_batches_changed(self) -> bool:
        if (count := self._finished - self._finished_at_start) < self._round:
            return False
        pace = (self._latest - self._start.wall) / count
        self.restart_clocks()
        have_changed = pace * _SIGN_OF_CHANGE < self._pace_in_turns
        if have_changed or not self._pace_in_turns:
            self._pace_in_turns = pace
        return have_changed

    def _end_turns(self, lost: bool, stretch: int = 1) -> None:
        self._stretch = stretch
        if lost:
            self._pace_in_turns = 0.0
            self._pause = min(_LONGEST_PAUSE, 4 * self._pause) or _FIRST_PAUSE
            self._next_trial = self._finished + self._pause * self._round
        self.restart_clocks()
        self.are_taken = False
