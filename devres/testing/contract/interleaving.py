"""Runs two calls in two threads that take turns, step by step, so that a race always happens."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

# A thread that misses its turn for this long is taken to be waiting for a lock of the other's.
_PATIENCE_SECONDS = 1.0
_MAX_MISSED_TURNS = 2
_MAX_STEPS = 20_000


class _ThreadState(threading.local):
    is_untraced = False


_this_thread = _ThreadState()


class Turns:
    """Two threads, 0 and 1, hand over after every line of Python and every call into C."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn = 0
        self._away: set[int] = set()
        self._steps = self._missed = 0

    def run(self, me: int, call: Callable[[], Result]) -> Result:
        def on_event(frame: FrameType, event: str, value: object) -> Any:
            if _this_thread.is_untraced:
                return None
            if event in ("line", "c_return"):
                self._hand_over(me)
            return on_event

        tracer, profiler = sys.gettrace(), sys.getprofile()
        _this_thread.is_untraced = True
        sys.settrace(on_event)
        sys.setprofile(on_event)
        try:
            self._hand_over(me)  # so both are tracing before either starts
            _this_thread.is_untraced = False
            return call()
        finally:
            _this_thread.is_untraced = True
            sys.setprofile(profiler)
            sys.settrace(tracer)
            with self._changed:
                self._away.add(me)
                self._turn = 1 - me
                self._changed.notify()

    def _hand_over(self, me: int) -> None:
        with self._changed:
            self._away.discard(me)
            self._turn = other = 1 - me
            self._steps += 1
            self._changed.notify()
            if other in self._away or self._steps > _MAX_STEPS or self._missed >= _MAX_MISSED_TURNS:
                return
            if not self._changed.wait_for(lambda: self._turn == me, _PATIENCE_SECONDS):
                self._away.add(other)
                self._missed += 1


def in_threads(count: int, work: Callable[[int], Result]) -> list[Result]:
    """`work(0)` to `work(count - 1)`, each in a new thread, started together."""
    start = threading.Barrier(count)

    def run(index: int) -> Result:
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def untraced(call: Callable[..., Result], *args: Any) -> Result:
    """Make a call as one step, without handing over."""
    # By a flag: on Python 3.13, switching one thread's tracing makes the other lose events.
    previous, _this_thread.is_untraced = _this_thread.is_untraced, True
    try:
        return call(*args)
    finally:
        _this_thread.is_untraced = previous
