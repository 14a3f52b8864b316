"""Threads, forks and memory on the host."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

# Asking the system takes a fraction of a millisecond, too long for small transforms.
WORTH_CHECKING = 2**27

# FFTW's planner, of which FINUFFT and pyFFTW each have a copy, works under a mutex. A child
# forked while another thread held it would wait for ever, so forks wait for planning to end.
planning = threading.RLock()

# Forks also wait for one lock of each thread, so that threads need not wait for each other.
_this_thread = threading.local()
_locks_of_threads: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_adding_a_lock = threading.RLock()
_held_for_fork: "list[threading.RLock]" = []

_forked = _used_threads = False


def delaying_forks() -> "threading.RLock":
    """Use `with` this around a call of ducc0.

    A fork shuts its pool of threads down, which fails the work in it or hangs the child.
    """
    if not hasattr(_this_thread, "lock"):
        with _adding_a_lock:
            _this_thread.lock = threading.RLock()
            _locks_of_threads.add(_this_thread.lock)
    lock: threading.RLock = _this_thread.lock
    return lock


def _before_fork() -> None:
    _adding_a_lock.acquire()
    _held_for_fork.append(_adding_a_lock)
    # Planning comes last, since the collector may destroy a plan in the midst of other work.
    for lock in *_locks_of_threads, planning:
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    held = _held_for_fork.copy()
    _held_for_fork.clear()
    for lock in reversed(held):
        lock.release()


def _enter_child() -> None:
    global _forked
    _forked = True
    _after_fork()
    if _used_threads:  # then our copies have started torch's OpenMP threads too
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_enter_child
    )


def thread_count() -> int:
    """torch's thread count, or one where more would hang or vary the rounding.

    OpenMP's threads do not survive a fork, and a child that asks for them never returns.
    """
    count = torch.get_num_threads()
    return 1 if count == 1 or _forked or torch.are_deterministic_algorithms_enabled() else count


def note_threads(count: int) -> None:
    """Call this before working on `count` threads, so that forked children keep off them."""
    global _used_threads
    _used_threads |= count > 1


def has_memory(nbytes: float) -> bool:
    return nbytes < WORTH_CHECKING or nbytes <= available_memory()


def require_memory(nbytes: float, purpose: str) -> None:
    """Refuse work that cannot fit. Linux would grant the memory, and then kill the process."""
    if not has_memory(nbytes):
        raise MemoryError(
            f"{purpose} needs at least {nbytes / 2**30:,.1f} GiB of host memory, and "
            f"{available_memory() / 2**30:,.1f} GiB are available. Use a smaller grid, a smaller "
            "batch or single precision."
        )


def available_memory() -> float:
    """What the machine, the container and `ulimit` all allow; infinite where none of them says."""
    machine, process = _read_table("/proc/meminfo"), _read_table("/proc/self/status")
    if "MemAvailable" not in machine:
        return math.inf
    import resource

    swap = machine.get("SwapFree", 0)
    allowed = [machine["MemAvailable"] + swap]
    for limit, used in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            allowed.append(cap - process.get(used, 0))
    for path in _container_limits():
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            allowed.append(int(path.read_text()) + swap - process.get("RssAnon", 0))
    return max(0, min(allowed))


def _container_limits() -> Iterator[Path]:
    """The limits of this process's control group and of those above it, as a batch job has."""
    root = Path("/sys/fs/cgroup")
    yield root / "memory" / "memory.limit_in_bytes"
    for line in _read_lines("/proc/self/cgroup"):
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            yield from (root / folder / "memory.max" for folder in (group, *group.parents))


def _read_table(path: str) -> dict[str, int]:
    rows = (line.split() for line in _read_lines(path) if line.endswith(" kB"))
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[1].isdigit()}


def _read_lines(path: str) -> list[str]:
    try:
        return Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return []
