"""Messages between rank 0 and the other ranks, over a gloo group that nothing else uses.

gloo reports a rank that has died, but it has no heartbeat, and its only defence against a silent
host is a time limit on each wait. A wait for a result can have none, since a batch may take hours.
So each link has a thread that sends, if only a heartbeat, and one that receives: silence then means
that the other rank is gone.

Meeting, gathering and the transport itself are torch.distributed's. Its other tools do not fit:

- `send_object_list` and `recv_object_list` take no time limit but the group's, which must be long
  enough for ranks to arrive. It would also cover a whole message, so a large state on a slow
  network would pass for a lost rank.
- `monitored_barrier` finds the ranks that do not call it in time. All would have to call it in
  step, and to agree on the last call, whereas a heartbeat rides on a link that is there already.
- A store has no wait for whichever rank answers first, and would route every result through the
  process that hosts it, which may itself be the one that is lost.
"""

import atexit
import enum
import os
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from devres.parallel import distributed

# The time limit applies to each piece, so a large message may take as long as it needs.
_PIECE_BYTES = 4 << 20


class Kind(enum.IntEnum):
    HEARTBEAT = enum.auto()
    GOODBYE = enum.auto()  # The last message on a link. Its payload says why, as text.
    START = enum.auto()  # Rank 0 begins a map: its state, and what it knows of the input.
    BATCH = enum.auto()  # Compute this index. The payload is the batch, unless the rank loads it.
    RESULT = enum.auto()  # The answer to a BATCH, or to START.
    FAILURE = enum.auto()  # This index raised.
    STOP = enum.auto()  # Rank 0 needs nothing more, but its loop may yet fail.
    END = enum.auto()  # The sender is done with this map. The payload is its error, if any.
    COMPUTED = enum.auto()  # Never sent: a worker tells its own rank that this index is done.


class Message(NamedTuple):
    kind: Kind
    number: int = 0  # Which call of `map` it belongs to.
    batch: int = 0
    payload: bytearray = bytearray()
    sender: int = -1


class Links:
    """This rank's connections: to all others on rank 0, and to rank 0 elsewhere.

    Whatever arrives is put in `inbox`. A link's last message is always a GOODBYE, whether the
    other rank closed it or was lost.
    """

    def __init__(self, group: "dist.ProcessGroup") -> None:
        for links in list(_unclosed):  # of pools that were dropped
            if not any(thread.is_alive() for thread in links._threads):
                links.close()
        self.rank = group.rank()
        self.peers = list(range(1, group.size())) if self.rank == 0 else [0]
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._group = group
        self._pid = os.getpid()
        self._timeout = distributed.silence_timeout()
        self._outboxes = {peer: queue.SimpleQueue[Message]() for peer in self.peers}
        self._threads: list[threading.Thread] = [
            threading.Thread(target=self._loop, args=(step, peer), name="devres-link", daemon=True)
            for peer in self.peers
            for step in (Links._send_next, Links._receive_next)
        ]
        _unclosed.add(self)
        # A thread that returns from gloo while the interpreter shuts down aborts the process.
        # Registered anew, so that it comes before the end of the default group.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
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
        if self._pid == os.getpid() and self in _unclosed:
            self.hang_up()
            for thread in self._threads:
                thread.join()
            _unclosed.discard(self)
            distributed.end_group(self._group)
            del self._group  # Its sockets close with the last reference.

    def _loop(self, step: Callable[["Links", int], Kind], peer: int) -> None:
        try:
            while step(self, peer) is not Kind.GOODBYE:
                pass
        except Exception as error:
            reason = (
                f"rank {self.rank} lost contact with rank {peer}. A rank has died, or was silent "
                f"for {self._timeout.total_seconds():g} s, the limit that "
                f"{distributed.TIMEOUT_VARIABLE} sets ({type(error).__name__}: {error})"
            )
            self.inbox.put(Message(Kind.GOODBYE, payload=bytearray(reason.encode())))
            # The others hear of it at once, even if this rank is in the middle of a long batch.
            self.hang_up(reason)

    def _send_next(self, peer: int) -> Kind:
        try:
            message = self._outboxes[peer].get(timeout=min(1, self._timeout.total_seconds() / 10))
        except queue.Empty:
            message = Message(Kind.HEARTBEAT)
        header = torch.tensor([*message[:3], len(message.payload)], device="cpu")
        for piece in (header, *_pieces(message.payload)):
            self._group.send([piece], peer, 0).wait(self._timeout)
        return message.kind

    def _receive_next(self, peer: int) -> Kind:
        header = torch.empty(4, dtype=torch.int64, device="cpu")
        self._group.recv([header], peer, 0).wait(self._timeout)
        code, number, batch, nbytes = header.tolist()
        kind, payload = Kind(code), bytearray(nbytes)
        for piece in _pieces(payload):
            self._group.recv([piece], peer, 0).wait(self._timeout)
        if kind is not Kind.HEARTBEAT:
            self.inbox.put(Message(kind, number, batch, payload, peer))
        if kind is Kind.GOODBYE:  # The answer ends the other side's receiving thread.
            self.send(peer, Message(Kind.GOODBYE))
        return kind


def _pieces(payload: bytearray) -> tuple[torch.Tensor, ...]:
    return torch.frombuffer(payload, dtype=torch.uint8).split(_PIECE_BYTES) if payload else ()


_unclosed: set[Links] = set()


def _close_all() -> None:
    for links in list(_unclosed):
        links.close()
