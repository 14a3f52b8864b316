"""Long-lived threads that run jobs in order.

`concurrent.futures.ThreadPoolExecutor` would not do: it hangs in a forked child, runs every
queued job before the interpreter may exit, and still holds a job's arguments, here a replica's
device memory, after it has reported the result.
"""

import atexit
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

SIGNAL_POLL_SECONDS = 0.1

_EXIT_PATIENCE_SECONDS = 5.0


def wait_interruptibly(held: threading.Lock, is_done: Callable[[], bool]) -> None:
    """Wait for the release of a lock, which comes after `is_done` turns true.

    A signal that arrives just before the wait begins, or on another thread, does not end it.
    """
    while not is_done():
        if held.acquire(timeout=SIGNAL_POLL_SECONDS):
            held.release()


class Job(Generic[T]):
    """A call handed to a `Worker`. Waiting for it can be interrupted, and taken up again."""

    def __init__(self, call: Callable[[], T]) -> None:
        # Popping is atomic, so exactly one of `run` and `cancel` gets the call.
        self._unclaimed = [call]
        self._value: T
        self._error: BaseException | None = None
        self._done = False
        self._pid = os.getpid()
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        """Make the call in this thread, unless it was cancelled."""
        try:
            call = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._value = call()
        except BaseException as error:
            self._error = error
        finally:
            del call  # whoever wakes up may count on the arguments being released
            self._finish()
            del self  # the traceback holds this frame

    def cancel(self) -> bool:
        """Drop the call unless it has started, and say whether it was dropped."""
        try:
            self._unclaimed.pop()
        except IndexError:
            return False
        self._error = CancelledError()
        self._finish()
        return True

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the call has ended or is cancelled, and say whether that happened in time."""
        if self._done:
            return True
        if self._pid != os.getpid():
            raise RuntimeError("This work was started before a fork; its thread is in the parent.")
        if timeout is None:
            wait_interruptibly(self._running, lambda: self._done)
        elif self._running.acquire(timeout=timeout):
            self._running.release()
        return self._done

    def result(self) -> T:
        """Wait, then return what the call returned or raise what it raised."""
        self.wait()
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self  # the traceback holds this frame

    def _finish(self) -> None:
        self._done = True
        self._running.release()


class _Thread(threading.Thread):
    """Holds no reference to its `Worker`, so that the worker can be collected."""

    def __init__(self, name: str) -> None:
        # A daemon, because the interpreter joins other threads before `atexit` could stop them.
        super().__init__(name=name, daemon=True)
        self.jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self.pid = os.getpid()
        self.stopping = False

    def run(self) -> None:
        while (job := self.jobs.get()) is not None:
            if self.stopping:
                job.cancel()
            else:
                job.run()
            del job

    def stop(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self.stopping = True
        self.jobs.put(None)


class Worker:
    """One thread, started by the first job, that ends when this object is closed or collected.

    A queued or running job keeps alive what it refers to, so it should not refer to the worker's
    owner. A forked child gets a new thread.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: _Thread | None = None
        self._closed = False

    def submit(self, function: Callable[..., T], /, *args: Any) -> Job[T]:
        """Queue `function(*args)` behind the jobs submitted earlier."""
        job = Job(lambda: function(*args))
        with _lock:
            if self._closed:
                raise RuntimeError(f"The thread {self._name!r} has been closed.")
            if not _exiting:
                self._started_thread().jobs.put(job)
                return job
        job.run()  # from a later `atexit` function: nothing would join a new thread
        return job

    def is_current(self) -> bool:
        """Whether the caller is this worker, which must never wait for one of its own jobs."""
        return self._thread is threading.current_thread()

    def close(self, wait: bool = True) -> None:
        """Cancel the queued jobs and end the thread, after the job that is running."""
        with _lock:
            self._closed = True
            thread = self._thread
        if thread is not None and thread.pid == os.getpid():
            thread.stop()
            if wait and not self.is_current():
                thread.join()

    def _started_thread(self) -> _Thread:
        if self._thread is None or self._thread.pid != os.getpid():
            thread = _Thread(self._name)
            weakref.finalize(self, thread.stop).atexit = False
            _threads.add(thread)
            thread.start()
            self._thread = thread
        return self._thread


def submit_together(
    workers: Iterable[Worker], function: Callable[..., T], arguments: Iterable[Sequence[Any]]
) -> list[Job[T]]:
    """One job for each worker, with no other thread's job in between.

    Jobs that wait for each other would deadlock if two groups reached the workers in different
    orders.
    """
    with _lock:
        return [
            worker.submit(function, *args) for worker, args in zip(workers, arguments, strict=True)
        ]


# Orders `submit` against `close` and exit, so that no job is queued behind the signal to stop.
# Reentrant, because a finalizer may close one worker while this thread submits to another.
_lock = threading.RLock()
_threads: weakref.WeakSet[_Thread] = weakref.WeakSet()
_exiting = False


def _forget_parents_threads() -> None:
    global _lock
    _lock = threading.RLock()
    _threads.clear()


@atexit.register
def _stop_all() -> None:
    """A daemon thread that returns from torch into a finalized interpreter aborts the process."""
    global _exiting
    with _lock:
        _exiting = True
        threads = [thread for thread in _threads if thread.is_alive()]
    for thread in threads:
        thread.stop()
        # Nobody is left to want the result of a job that still runs, as after Ctrl-C.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)
