"""Meets the other ranks of torch.distributed, and pickles values and exceptions for them."""

import atexit
import contextlib
import functools
import itertools
import math
import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

TIMEOUT_VARIABLE = "DEVRES_POOL_TIMEOUT"
_DEFAULT_TIMEOUT = 60.0
# Ranks reach their first meeting minutes apart when they import from a shared disk.
_TIMEOUTS_TO_JOIN = 10

_meetings = itertools.count()


def exist() -> bool:
    """Whether this process has a default group, or was launched to have one."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return dist.is_available() and (dist.is_initialized() or launched)


def silence_timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError, OverflowError):
        if 0.1 <= float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds, 0.1 or more, not {text!r}.")


def new_group() -> "dist.ProcessGroup":
    """A new gloo group of all ranks. Starts the default group if the script has not."""
    timeout = _TIMEOUTS_TO_JOIN * silence_timeout()
    if not dist.is_initialized():
        # The script may go on to use this group, so it gets the backends that it would expect.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=timeout)
        # Not sooner: under torchrun a second default group would find the first one's keys.
        atexit.register(_end_default_group, dist.group.WORLD, os.getpid())
    return dist.new_group(backend="gloo", timeout=timeout)


def end_group(group: "dist.ProcessGroup") -> None:
    # The script may have destroyed the default group, and with it all others.
    if dist.is_initialized():
        with contextlib.suppress(ValueError):
            dist.destroy_process_group(group)


def _end_default_group(group: object, pid: int) -> None:
    if pid == os.getpid() and dist.group.WORLD is group:
        dist.destroy_process_group()


def gather(group: "dist.ProcessGroup", compute: Callable[[], T]) -> list[T]:
    """What `compute` returns on every rank. If it raises on one, all of them raise."""

    def exchange(own: bytes) -> list[bytes]:
        replies = [b""] * group.size()
        dist.all_gather_object(replies, own, group)
        return replies

    return _gather(exchange, group.rank(), compute)


def gather_once(compute: Callable[[], T]) -> list[T]:
    """As `gather`, but leaves the script free to call `init_process_group` afterwards."""
    if dist.is_initialized():
        group = new_group()
        try:
            return gather(group, compute)
        finally:
            end_group(group)

    launchers_store, rank, count = _rendezvous()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"devres/{attempt}/{next(_meetings)}", launchers_store)

    def exchange(own: bytes) -> list[bytes]:
        store.set(str(rank), own)  # type: ignore[arg-type]
        replies = [store.get(str(each)) for each in range(count)]
        store.set(f"{rank} has read", "")
        if rank == 0:  # Without torchrun the store lives in this process, which may end next.
            store.wait([f"{each} has read" for each in range(count)])
        return replies

    return _gather(exchange, rank, compute)


@functools.cache
def _rendezvous() -> tuple["dist.Store", int, int]:
    return next(dist.rendezvous("env://", timeout=_TIMEOUTS_TO_JOIN * silence_timeout()))


def _gather(
    exchange: Callable[[bytes], Sequence[bytes]], rank: int, compute: Callable[[], T]
) -> list[T]:
    try:
        own = encode((compute(), None))
    except Exception as error:
        exchange(bytes(encode((None, encode_error(error, rank)))))
        raise
    replies = [pickle.loads(reply) for reply in exchange(bytes(own))]
    for _, failure in replies:
        if failure is not None:
            raise decode_error(failure)
    return [value for value, _ in replies]


def encode(value: object) -> bytearray:
    """Pickle `value`, into memory that a tensor can wrap."""
    payload = bytearray()
    _Pickler(SimpleNamespace(write=payload.extend), protocol=5).dump(value)
    return payload


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # The far side's devices differ, and a view would take its whole storage along.
        return value.detach().to("cpu", copy=True).__reduce_ex__(5)


def encode_error(error: BaseException, rank: int) -> bytearray:
    """An exception, which arrives as itself if it can and as a RuntimeError if it cannot."""
    forms = []
    # Pickle calls an exception's constructor with its `args`, which many constructors do not
    # expect. The second form goes around the constructor.
    for form in (error, (type(error), error.args, vars(error))):
        with contextlib.suppress(Exception):
            forms.append(encode(form))
    notes = [str(note) for note in getattr(error, "__notes__", ())]
    if not any(note.startswith("Traceback on rank") for note in notes):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        notes.append(f"Traceback on rank {rank}:\n{frames}")
    return encode((forms, type(error).__name__, _text_of(error), notes))


def decode_error(payload: bytearray) -> BaseException:
    forms, name, text, notes = pickle.loads(payload)
    error: BaseException = RuntimeError(f"{name}: {text}")
    for form in forms:
        with contextlib.suppress(Exception):
            candidate = pickle.loads(form)
            if isinstance(candidate, tuple):
                kind, args, attributes = candidate
                candidate = kind.__new__(kind, *args)
                vars(candidate).update(attributes)
            if isinstance(candidate, BaseException) and _text_of(candidate) == text:
                error = candidate
                break
    error.__notes__ = notes
    return error


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"
