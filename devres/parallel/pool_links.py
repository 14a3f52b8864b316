"""Messages between rank 0 and the other ranks, over a gloo group that nothing else uses.

A wait for a result has no sensible time limit, since a batch may take hours. So each link has a
thread that sends, if only a heartbeat, and one that receives: silence then means that the other
rank is gone, and every blocking call into gloo can have a limit.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import math
import os
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from devres.parallel.pool_wire import decode, decode_error, encode, encode_error

TIMEOUT_VARIABLE = "DEVRES_POOL_TIMEOUT"
DEFAULT_TIMEOUT = 60.0
# Ranks reach their first meeting minutes apart when they import from a shared disk.
JOIN_TIMEOUTS = 10
# The time limit applies to each piece, so a large message may take as long as it needs.
PIECE_BYTES = 4 << 20


class Kind(enum.IntEnum):
    HEARTBEAT = enum.auto()
    GOODBYE = enum.auto()  # The last message on a link. Its payload says why, as text.
    START = enum.auto()  # Rank 0 begins a map: its state, and what it knows of the input.
    READY = enum.auto()
    TASK = enum.auto()  # Compute this index. The payload is the batch, unless the rank loads it.
    RESULT = enum.auto()
    FAILURE = enum.auto()  # This index raised.
    ABORT = enum.auto()  # A rank cannot go on with this map.
    END = enum.auto()  # Rank 0 ends a map. The payload is the error, if there was one.


class Message(NamedTuple):
    kind: Kind
    number: int = 0  # Which call of `map` it belongs to.
    batch: int = 0
    payload: Any = b""
    sender: int = -1


def has_ranks() -> bool:
    """Whether this process has a default group, or was launched to have one."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return dist.is_available() and (dist.is_initialized() or launched)


def silence_timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError, OverflowError):
        if 0.1 <= float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds, 0.1 or more, not {text!r}.")


def new_host_group() -> Any:
    """A new gloo group of all ranks. Starts the default group if the script has not."""
    timeout = JOIN_TIMEOUTS * silence_timeout()
    if not dist.is_initialized():
        # The script may go on to use this group, so it gets the backends that it would expect.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=timeout)
        # Not at close: under torchrun a second default group would find the first one's keys.
        atexit.register(_end_default_group, dist.group.WORLD, os.getpid())
    return dist.new_group(backend="gloo", timeout=timeout)


def gather(group: Any, compute: Callable[[], Any]) -> list[Any]:
    """What `compute` returns on every rank. If it raises on one, all of them raise."""
    replies: list[Any] = [None] * group.size()
    try:
        own = bytes(encode(compute()))
    except Exception as error:
        dist.all_gather_object(replies, (False, bytes(encode_error(error, group.rank()))), group)
        raise
    dist.all_gather_object(replies, (True, own), group)
    for has_succeeded, payload in replies:
        if not has_succeeded:
            raise decode_error(payload)
    return [decode(payload) for _, payload in replies]


def end_group(group: Any) -> None:
    # The script may have destroyed the default group, and with it all others.
    if dist.is_initialized():
        with contextlib.suppress(ValueError):
            dist.destroy_process_group(group)


def _end_default_group(group: Any, pid: int) -> None:
    if pid == os.getpid() and dist.group.WORLD is group:
        _close_all()
        dist.destroy_process_group()


class Links:
    """This rank's connections: to all others on rank 0, and to rank 0 elsewhere.

    Whatever arrives is put in `inbox`. A link's last message is always a GOODBYE, whether the
    other rank closed it or was lost.
    """

    def __init__(self, group: Any) -> None:
        for abandoned in [links for links in _unclosed if links._has_ended()]:
            abandoned.close()
        self.rank: int = group.rank()
        self.peers = list(range(1, group.size())) if self.rank == 0 else [0]
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._group = group
        self._pid = os.getpid()
        self._timeout = silence_timeout()
        self._outboxes: dict[int, queue.SimpleQueue[Message]] = {
            peer: queue.SimpleQueue() for peer in self.peers
        }
        self._threads = [
            threading.Thread(target=loop, args=(peer,), name=f"devres-link-{peer}", daemon=True)
            for peer in self.peers
            for loop in (self._send_loop, self._receive_loop)
        ]
        _unclosed.add(self)
        for thread in self._threads:
            thread.start()

    def send(self, peer: int, message: Message) -> None:
        self._outboxes[peer].put(message)

    def hang_up(self, reason: str | None = None) -> None:
        """End every link, after what has been sent so far. Does not wait."""
        reason = reason or f"rank {self.rank} closed its pool or ended"
        for peer in self.peers:
            self.send(peer, Message(Kind.GOODBYE, payload=bytearray(reason.encode())))

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self.hang_up()
        for thread in self._threads:
            thread.join()
        _unclosed.discard(self)
        group, self._group = self._group, None
        if group is not None:
            end_group(group)

    def _has_ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _send_loop(self, peer: int) -> None:
        interval = min(1.0, self._timeout.total_seconds() / 10)
        kind = Kind.HEARTBEAT
        try:
            while kind is not Kind.GOODBYE:
                kind = self._send_next(peer, interval)
        except Exception as error:
            self._lose(peer, error)

    def _send_next(self, peer: int, interval: float) -> Kind:
        try:
            kind, number, batch, payload, _ = self._outboxes[peer].get(timeout=interval)
        except queue.Empty:
            kind, number, batch, payload, _ = Message(Kind.HEARTBEAT)
        header = torch.tensor([kind, number, batch, len(payload)], device="cpu")
        for piece in (header, *_pieces(payload)):
            self._group.send([piece], peer, 0).wait(self._timeout)
        return kind

    def _receive_loop(self, peer: int) -> None:
        try:
            while self._receive_next(peer) is not Kind.GOODBYE:
                pass
        except Exception as error:
            self._lose(peer, error)
        else:
            self.send(peer, Message(Kind.GOODBYE))

    def _receive_next(self, peer: int) -> Kind:
        header = torch.empty(4, dtype=torch.int64, device="cpu")
        self._group.recv([header], peer, 0).wait(self._timeout)
        code, number, batch, nbytes = header.tolist()
        kind, payload = Kind(code), bytearray(nbytes)
        for piece in _pieces(payload):
            self._group.recv([piece], peer, 0).wait(self._timeout)
        if kind is not Kind.HEARTBEAT:
            self.inbox.put(Message(kind, number, batch, payload, peer))
        return kind

    def _lose(self, peer: int, error: Exception) -> None:
        reason = (
            f"rank {self.rank} lost contact with rank {peer}. A rank has died, or was silent for "
            f"{self._timeout.total_seconds():g} s, the limit that {TIMEOUT_VARIABLE} sets "
            f"({type(error).__name__}: {error})"
        )
        self.inbox.put(Message(Kind.GOODBYE, payload=reason.encode(), sender=peer))
        # The others hear of it at once, even if this rank is in the middle of a long batch.
        self.hang_up(reason)


def _pieces(payload: Any) -> tuple[torch.Tensor, ...]:
    return torch.frombuffer(payload, dtype=torch.uint8).split(PIECE_BYTES) if len(payload) else ()


_unclosed: set[Links] = set()


@atexit.register
def _close_all() -> None:
    """A thread that returns from gloo while the interpreter shuts down aborts the process."""
    for links in list(_unclosed):
        links.close()
