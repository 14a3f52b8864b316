"""One `map` across the ranks of torch.distributed.

Rank 0 leads. It sends START, waits for READY from everyone, and then treats the other ranks as so
many more devices: a TASK goes out for each of their batches as its window allows, and a RESULT or
FAILURE comes back. That window is all the flow control there is. Its END, with or without an
error, is the outcome on every rank.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Generator, Iterator, Sequence
from queue import Empty
from typing import Any, NamedTuple

import torch
from torch import nn

from devres.parallel import check_ranks, pool_batches
from devres.parallel.pool_batches import Pending
from devres.parallel.pool_crew import Run, Task
from devres.parallel.pool_links import Kind, Links, Message
from devres.parallel.pool_transfer import Courier, Parcel, has_streams
from devres.parallel.pool_wire import decode, decode_error, encode, encode_error
from devres.parallel.workers import SIGNAL_POLL_SECONDS

_BEFORE_ANY_BATCH = -1


class _Start(NamedTuple):
    tensors: dict[str, torch.Tensor]
    training: dict[str, bool]
    attributes: check_ranks.Attributes
    length: int | None  # In batches, where each rank loads its own; None where rank 0 sends them.
    keys: list[Any] | None
    input: str
    other_state: dict[str, bytes]


class Ranks:
    """What lasts from one map to the next."""

    def __init__(self, links: Links, device_counts: Sequence[int]) -> None:
        self.links = links
        self.number = 0
        self.lost: str | None = None
        # Batch i goes to owners[i % len(owners)], so each rank's share is as its device count.
        self.owners = [
            rank
            for turn in range(max(device_counts))
            for rank, count in enumerate(device_counts)
            if turn < count
        ]
        self.current: Leader | Follower | None = None
        self._early: list[Message] = []

    def begin(self) -> Leader | Follower:
        """This rank's part in the next map. A map that is still open ends here."""
        if self.current is not None:
            self.current.end(None)
        self.number += 1
        self.current = Leader(self) if self.links.rank == 0 else Follower(self)
        return self.current

    def receive(self, block: bool = True) -> Message | Task | None:
        """The next thing to arrive for the current map. Raises once a rank is gone."""
        for position, message in enumerate(self._early):
            if message.number == self.number:
                return self._early.pop(position)
        while self.lost is None:
            try:
                item = self.links.inbox.get(block, SIGNAL_POLL_SECONDS)
            except Empty:
                if block:
                    continue
                return None
            if isinstance(item, Task):
                return item
            if item.kind is Kind.GOODBYE:
                self.lost = bytes(item.payload).decode() or "it was closed"
            elif item.number == self.number:
                return item
            elif item.number > self.number:
                self._early.append(item)
        raise RuntimeError(f"This distributed Pool cannot go on: {self.lost}.")

    def send(self, peer: int, kind: Kind, batch: int = 0, payload: Any = b"") -> None:
        self.links.send(peer, Message(kind, self.number, batch, payload))


class Leader:
    """Rank 0's part in one map."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._replies: dict[tuple[int, int], Message] = {}
        self._has_ended = False
        self._has_failure = False
        self._courier = Courier()

    def start(self, run: Run, module: nn.Module, batches: Any) -> None:
        pool_batches.refuse_divided(batches)
        run.place = " of rank 0"
        self._output_device = run.output_device
        self._count = len(batches) if pool_batches.is_divisible(batches) else None
        self._keys = None if self._count is None else pool_batches.draw_keys(batches)
        if self._keys is not None:
            self._count = len(self._keys)
        start = _Start(
            _tensors(run.replicas[0]),
            {path: child.training for path, child in module.named_modules()},
            check_ranks.describe_resources(module),
            self._count,
            self._keys,
            pool_batches.describe(batches),
            check_ranks.describe_other_state(module),
        )
        self._tell_all(Kind.START, encode(start))

    def results(self, run: Run, batches: Any) -> Generator[Any, None, None]:
        for peer in self._ranks.links.peers:
            self.wait_for(peer, _BEFORE_ANY_BATCH)
        window = pool_batches.READ_AHEAD * len(self._ranks.owners)
        with contextlib.closing(self._submit_all(run, batches)) as submissions:
            for delivered, result in enumerate(pool_batches.in_order(submissions, window), 1):
                if delivered == self._count:
                    self.end(None)  # The caller may never ask for the item after the last.
                yield result
                del result

    def end(self, error: BaseException | None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._replies.clear()
            self._tell_all(Kind.END, b"" if error is None else encode_error(error, 0))

    def has_reply(self, peer: int, batch: int) -> bool:
        while (peer, batch) not in self._replies and self._collect(block=False):
            pass
        return (peer, batch) in self._replies

    def wait_for(self, peer: int, batch: int) -> Message:
        while (peer, batch) not in self._replies:
            self._collect(block=True)
        return self._replies.pop((peer, batch))

    def result_of(self, peer: int, batch: int) -> Any:
        reply = self.wait_for(peer, batch)
        if reply.kind is Kind.FAILURE:
            raise decode_error(reply.payload)
        target = self._output_device
        with _noting(f"Raised while receiving the result of batch {batch} from rank {peer}."):
            value = decode(reply.payload)
            if target.type == "cpu":
                return value
            return self._courier.send(Parcel.pack(value), target).unpack(target)

    def _collect(self, block: bool) -> bool:
        message = self._ranks.receive(block)
        if not isinstance(message, Message):
            return False
        if message.kind is Kind.ABORT:
            raise decode_error(message.payload)
        self._has_failure |= message.kind is Kind.FAILURE
        self._replies[message.sender, message.batch] = message
        return True

    def _submit_all(self, run: Run, batches: Any) -> Generator[Pending, None, None]:
        ranks, count = self._ranks, self._count
        if count is None:
            source = pool_batches.read_all(batches)
        else:
            source = pool_batches.read_share(batches, _share(ranks.owners, 0, count), self._keys)
        with contextlib.closing(source):
            for index, owner in enumerate(itertools.cycle(ranks.owners)):
                if index == count or self._has_failure or not run.wants_more:
                    return
                payload: Any = b""
                if count is None:
                    try:
                        batch = next(source)
                    except StopIteration:
                        return
                    if owner != 0:
                        with _noting(f"Raised while sending batch {index} to rank {owner}."):
                            payload = encode(batch)
                elif owner == 0:
                    batch = _load(source, index, 0)
                if owner == 0:
                    yield run.submit(index, batch)
                else:
                    ranks.send(owner, Kind.TASK, index, payload)
                    yield _Remote(self, owner, index)

    def _tell_all(self, kind: Kind, payload: Any) -> None:
        for peer in self._ranks.links.peers:
            self._ranks.send(peer, kind, payload=payload)


class _Remote(NamedTuple):
    leader: Leader
    peer: int
    batch: int

    def is_finished(self) -> bool:
        return self.leader.has_reply(self.peer, self.batch)

    def result(self) -> Any:
        return self.leader.result_of(self.peer, self.batch)


class Follower:
    """Another rank's part in one map."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._rank = ranks.links.rank
        self._has_ended = False
        self._has_failed = False
        self._share: Generator[Any, None, None] | None = None

    def start(self, run: Run, module: nn.Module, batches: Any) -> None:
        run.place = f" of rank {self._rank}"
        self._attributes = check_ranks.describe_resources(module)
        self._other_state = check_ranks.describe_other_state(module)
        run.on_finished = self._ranks.links.inbox.put

    def results(self, run: Run, batches: Any) -> Generator[Any, None, None]:
        try:
            while not self._has_ended:
                self._handle(self._ranks.receive(), run, batches)
        finally:
            if self._share is not None:
                self._share.close()
                self._share = None
        yield from ()

    def end(self, error: BaseException | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if error is None:
            error = RuntimeError(
                f"Rank {self._rank} dropped the iterator that Pool.map returned. Every rank must "
                "loop over it, since that is what computes its share."
            )
        self._ranks.send(0, Kind.ABORT, payload=encode_error(error, self._rank))

    def _handle(self, item: Message | Task | None, run: Run, batches: Any) -> None:
        if isinstance(item, Task):
            if item.run is run and item.device is not None:
                self._reply(item)
        elif item is None:
            return
        elif item.kind is Kind.START:
            self._follow(decode(item.payload), run, batches)
            self._ranks.send(0, Kind.READY, _BEFORE_ANY_BATCH)
        elif item.kind is Kind.TASK:
            self._submit(item, run)
        elif item.kind is Kind.END:
            self._has_ended = True
            if item.payload:
                raise decode_error(item.payload)

    def _follow(self, start: _Start, run: Run, batches: Any) -> None:
        if start.length is not None:
            if (own := pool_batches.describe(batches)) != start.input:
                raise ValueError(
                    f"Rank 0 has {start.input}, but rank {self._rank} has {own}. Give Pool.map the "
                    "same whole data set on every rank; each loads only its share."
                )
            share = _share(self._ranks.owners, self._rank, start.length)
            self._share = pool_batches.read_share(batches, share, start.keys, self._rank)
        for replica in run.replicas:
            _adopt(replica, start, self._rank)
        if unequal := sorted(start.other_state.items() ^ self._other_state.items()):
            raise ValueError(
                f"{unequal[0][0]!r} differs between ranks 0 and {self._rank}, and only parameters "
                "and buffers are taken from rank 0. Load the same state_dict on every rank."
            )
        for finding in check_ranks.compare({0: start.attributes, self._rank: self._attributes}):
            message = f"Results may depend on the rank that computes them. {finding}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _submit(self, message: Message, run: Run) -> None:
        if self._has_failed or not run.wants_more:
            return  # Rank 0 raises before it would need this batch.
        try:
            if self._share is None:
                with _noting(f"Raised while receiving batch {message.batch} on rank {self._rank}."):
                    batch = decode(message.payload)
            else:
                batch = _load(self._share, message.batch, self._rank)
            run.submit(message.batch, batch)
        except Exception as error:
            self._report(message.batch, error)

    def _reply(self, task: Task) -> None:
        if task.error is not None:  # Whatever its kind, it is raised in its turn.
            self._report(task.index, task.error)
            task.error = None
            return
        try:
            result = task.result()
            with _noting(f"Raised while sending the result of batch {task.index} to rank 0."):
                self._ranks.send(0, Kind.RESULT, task.index, encode(result))
        except Exception as error:
            self._report(task.index, error)

    def _report(self, batch: int, error: BaseException) -> None:
        self._has_failed = True
        self._ranks.send(0, Kind.FAILURE, batch, encode_error(error, self._rank))


def _share(owners: list[int], rank: int, count: int) -> Iterator[int]:
    return (index for index in range(count) if owners[index % len(owners)] == rank)


def _load(share: Iterator[Any], index: int, rank: int) -> Any:
    with _noting(f"Raised while loading batch {index} on rank {rank}."):
        for batch in share:
            return batch
        raise ValueError("The input holds fewer batches than its length says.")


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, with the buffers that are not persistent, as DDP sends them."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _adopt(replica: nn.Module, start: _Start, rank: int) -> None:
    """Give a replica rank 0's state. The rank's own module is not touched."""
    own = _tensors(replica)
    for name in sorted(own.keys() | start.tensors.keys()):
        ours, theirs = _layout(own.get(name)), _layout(start.tensors.get(name))
        if ours != theirs:
            raise ValueError(
                f"{name!r} is {theirs} on rank 0 but {ours} on rank {rank}. Build the same "
                "module on every rank; only the values are taken from rank 0."
            )
    for device in filter(has_streams, {tensor.device for tensor in own.values()}):
        torch.accelerator.synchronize(device)  # The replica may have been made on another stream.
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(start.tensors[name])
    for path, child in replica.named_modules():
        child.training = start.training.get(path, child.training)


def _layout(tensor: torch.Tensor | None) -> str:
    return "missing" if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)}"
