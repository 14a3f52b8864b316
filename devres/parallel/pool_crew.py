"""The threads of a pool, and the batches that pass through them.

The caller may be interrupted between any two instructions, and the garbage collector may stop a
run on any thread. So there is no lock around the queue: every shared step is one atomic operation
of a deque, a SimpleQueue or a bare lock.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import contextvars
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch import nn

from devres.parallel.cycles import ReplicaCycles
from devres.parallel.pool_transfer import Courier, Parcel, has_streams, wait_for
from devres.parallel.pool_turns import Turns
from devres.parallel.replicate import detached_replicas
from devres.parallel.workers import Worker, wait_interruptibly

CLOSED = "This Pool is closed. Read its results inside the `with` block, or make a new Pool."


class Task:
    """One batch, from its submission to its result."""

    def __init__(self, run: Run, index: int, batch: Parcel) -> None:
        self.run = run
        self.index = index
        self.batch: Parcel | None = batch
        self.is_prefetched = False
        self.device: torch.device | None = None
        self.output: Parcel | None = None
        self.error: BaseException | None = None
        self._finished = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self) -> None:
        self.batch = None
        self._finished = True
        self._unfinished.release()
        if self.run.on_finished is not None:
            self.run.on_finished(self)

    def is_finished(self) -> bool:
        return self._finished

    def result(self) -> Any:
        wait_interruptibly(self._unfinished, self.is_finished)
        try:
            if self.error is not None:
                raise self.error
            if self.output is None:
                raise RuntimeError(CLOSED)
            try:
                return self.output.unpack(self.run.output_device)
            except Exception as error:  # A GPU reports a failed kernel only now.
                self.blame(error)
                raise
        finally:
            self.error = self.output = None  # The traceback holds this task.

    def blame(self, error: BaseException) -> None:
        error.add_note(f"Raised by batch {self.index} on {self.device}{self.run.place}.")


class Run:
    """One call of `map`: its replicas, and the modes and streams of the caller."""

    def __init__(self, crew: Crew, module: nn.Module, output_device: torch.device) -> None:
        self.output_device = output_device
        self.place = ""
        self.on_finished: Callable[[Task], None] | None = None
        self._cycles = ReplicaCycles()
        self.replicas = detached_replicas(module, crew.devices, self._cycles)
        self._crew = crew
        crew.turns.restart_clocks()
        # Batches after this one are not computed.
        self._last_wanted: float = math.inf
        self._failed: list[Task] = []
        self._busy = [threading.Lock() for _ in crew.devices]
        self._latest: list[list[torch.Event]] = [[] for _ in crew.devices]
        # The caller's streams, because plans belong to a stream and are shared with the original.
        self._streams = [
            torch.accelerator.current_stream(d) if has_streams(d) else None for d in crew.devices
        ]
        self._pin = any(map(has_streams, crew.devices))
        self._context = contextvars.copy_context()
        self._threads = torch.get_num_threads()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", *(device.type for device in crew.devices)}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }

    @property
    def wants_more(self) -> bool:
        return self._last_wanted == math.inf

    def submit(self, index: int, batch: Any) -> Task:
        try:
            with torch.inference_mode(self._inference):
                parcel = Parcel.pack(batch, pin=self._pin)
        except Exception as error:
            error.add_note(f"Raised while copying batch {index}{self.place}.")
            raise
        task = Task(self, index, parcel)
        self._crew.put(task)
        return task

    def stop(self, wait: bool = True) -> None:
        """Skip the batches that have not started, and wait for those that have."""
        self._last_wanted = -math.inf
        if wait and self._crew.can_wait():
            for busy, events in zip(self._busy, self._latest, strict=True):
                with busy, contextlib.suppress(RuntimeError):  # Nobody wants these results.
                    wait_for(events)
        self.replicas = []
        while self._failed:  # An error that was never raised holds its task and a replica.
            self._failed.pop().error = None
        self._cycles.release()

    def execute(self, task: Task, lane: _Lane) -> None:
        with self._busy[lane.slot]:
            if task.index > self._last_wanted:
                return
            task.device = lane.device
            try:
                task.output = self._context.copy().run(self._compute, task, lane)
                self._latest[lane.slot][:] = task.output.events
            except BaseException as error:
                self._fail(task, error)

    def _fail(self, task: Task, error: BaseException) -> None:
        task.error = error
        self._failed.append(task)
        # Two failures may race here. Either value keeps every batch before the first failure.
        if self._last_wanted > task.index:
            self._last_wanted = task.index
        with contextlib.suppress(Exception):  # Some exceptions take no notes.
            task.blame(error)

    def _compute(self, task: Task, lane: _Lane) -> Parcel:
        if (stream := self._streams[lane.slot]) is not None:
            torch.accelerator.set_stream(stream)
        if torch.get_num_threads() != self._threads:  # OpenMP keeps this per thread.
            torch.set_num_threads(self._threads)
        with contextlib.ExitStack() as modes:
            if self._inference:
                modes.enter_context(torch.inference_mode())
            modes.enter_context(torch.no_grad())
            for kind, dtype in self._autocast.items():
                modes.enter_context(torch.autocast(kind, dtype))
            batch = lane.load(task)
            return lane.unload(_call(self.replicas[lane.slot], batch), self.output_device)


def _call(replica: nn.Module, batch: Any) -> Any:
    if isinstance(batch, (tuple, list)) and not isinstance(batch, nn.utils.rnn.PackedSequence):
        return replica(*batch)
    return replica(**batch) if isinstance(batch, Mapping) else replica(batch)


class _Lane:
    """What one thread keeps between batches, so that copies overlap with work on its device."""

    def __init__(self, slot: int, device: torch.device, waiting: collections.deque[Task]) -> None:
        self.slot = slot
        self.device = device
        self._waiting = waiting
        self._uploads, self._downloads = Courier(), Courier()
        self._prefetched: dict[Task, Parcel] = {}
        self._launched: collections.deque[list[torch.Event]] = collections.deque()

    def take(self) -> Task | None:
        """The batch that is on this device already, unless another took it; else the oldest."""
        for task in self._prefetched:
            with contextlib.suppress(ValueError):
                self._waiting.remove(task)
                return task
        self.forget_prefetched()
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def forget_prefetched(self) -> None:
        self._prefetched.clear()

    def load(self, task: Task) -> Any:
        assert task.batch is not None
        parcel = self._prefetched.pop(task, None) or self._uploads.send(task.batch, self.device)
        batch = parcel.unpack(self.device)
        if has_streams(self.device):
            self._prefetch()
        return batch

    def unload(self, output: Any, target: torch.device) -> Parcel:
        parcel = Parcel.pack(output)
        self._launched.append(parcel.events)
        return self._downloads.send(parcel, target)

    def rest(self, before_waiting: Callable[[], None]) -> None:
        """Wait until the device is nearly free.

        Launching returns at once, so a thread that did not wait would claim every batch.
        """
        while len(self._launched) > 1:
            with contextlib.suppress(RuntimeError):  # The reader of that result gets it too.
                wait_for(self._launched.popleft(), before_waiting)

    def _prefetch(self) -> None:
        """Start the next upload now, since a forward that reads a result back blocks this thread.

        The batch stays in the queue, so a device that is free sooner still takes it.
        """
        for task in self._waiting.copy():
            if not task.is_prefetched and (batch := task.batch) is not None:
                task.is_prefetched = True
                with contextlib.suppress(Exception):  # It is tried again, and reported, in turn.
                    self._prefetched[task] = self._uploads.send(batch, self.device)
                return


class Crew:
    """One thread per device, all taking batches from one queue."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.closed = False
        self._pid = os.getpid()
        self._waiting: collections.deque[Task] = collections.deque()
        # At least one token per waiting task. Each wakes one thread, however many there are.
        self._tokens: SimpleQueue[None] = SimpleQueue()
        self.turns = Turns(len(self.devices))
        self._workers = [Worker(f"devres-pool-{device}") for device in self.devices]
        self._threads: set[threading.Thread] = set()
        _crews.add(self)
        try:
            for slot, worker in enumerate(self._workers):
                lane = _Lane(slot, self.devices[slot], self._waiting)
                if worker.submit(self._serve, lane, threading.current_thread()).wait(0):
                    raise RuntimeError("A Pool cannot start threads while the interpreter exits.")
        except BaseException:
            self.close()
            raise

    def require_usable(self) -> None:
        if self.closed:
            raise RuntimeError(CLOSED)
        if self._pid != os.getpid():
            raise RuntimeError(
                "This Pool was made before a fork, and its threads are in the parent process. "
                "Make a new Pool in the child."
            )
        if not self.can_wait():
            raise RuntimeError(
                "A module used the Pool that is running it, and would wait for itself for ever. "
                "Give the inner computation a Pool of its own."
            )

    def can_wait(self) -> bool:
        return self._pid == os.getpid() and threading.current_thread() not in self._threads

    def put(self, task: Task) -> None:
        try:
            self._waiting.append(task)
        finally:  # An interrupt must not leave a task without its token.
            self._tokens.put(None)
        if self.closed:
            self._drop_waiting()

    def close(self, wait: bool = True) -> None:
        """End the threads, each after the batch that it is computing."""
        self.closed = True
        if self._pid != os.getpid():
            return
        self._tokens.put(None)
        self._drop_waiting()
        # Otherwise the workers end with this object. Closing one takes a lock that is held while
        # threads start, and the collector may be calling from the very thread that is starting.
        if wait and self.can_wait():
            for worker in self._workers:
                worker.close()

    def _drop_waiting(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._waiting.popleft().finish()

    def _serve(self, lane: _Lane, creator: threading.Thread) -> None:
        if threading.current_thread() is creator:  # At exit, a worker runs its jobs on the caller.
            return
        self._threads.add(threading.current_thread())
        try:
            while self._serve_one(lane):
                lane.rest(before_waiting=self.turns.give_up)
        except BaseException:
            self.close(wait=False)  # Nobody must wait for a thread that is gone.
            raise
        finally:
            self.turns.give_up()
        self._tokens.put(None)  # Passes the news of the closing on.

    def _serve_one(self, lane: _Lane) -> bool:
        try:
            self._tokens.get_nowait()
        except Empty:
            lane.forget_prefetched()
            self.turns.give_up()
            self._tokens.get()
        self.turns.take()
        if self.closed:
            return False
        if (task := lane.take()) is not None:
            try:
                task.run.execute(task, lane)
            finally:
                task.finish()
            self.turns.count()
        return True


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Runs just before the workers' own exit function, which joins the threads."""
    for crew in list(_crews):
        crew.close(wait=False)
