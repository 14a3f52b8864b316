"""Scratch memory for native code."""

import operator
from typing import Any

import torch
from torch import Tensor

from devres.core import Lease
from devres.core.resource import DeviceResource

ALIGNMENT = 256  # what cudaMalloc promises, and so what CUDA libraries assume

_SMALLEST = 512
_DOUBLING_ENDS = 16 * 2**20
_LEGACY_DEFAULT_STREAM = 1  # the array interface's name for stream 0


class Block:
    """Aligned memory with undefined contents, yours until the `with` ends."""

    __slots__ = ("__weakref__", "_bytes", "_stream")

    def __init__(self, device: torch.device, nbytes: int) -> None:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        if memory.data_ptr() % ALIGNMENT:  # torch promises less on the host
            memory = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
            memory = memory.narrow(0, -memory.data_ptr() % ALIGNMENT, nbytes)
        self._bytes = memory
        self._stream = torch.cuda.current_stream(device).cuda_stream if memory.is_cuda else None

    @property
    def ptr(self) -> int:
        return self._bytes.data_ptr()

    @property
    def nbytes(self) -> int:
        """At least what was asked for."""
        return self._bytes.numel()

    @property
    def tensor(self) -> Tensor:
        """The block as uint8. Each is a new view, so reshaping one leaves the block as it is."""
        return self._bytes.detach()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._stream is None:  # consumers test for this with hasattr
            raise AttributeError(f"A block on {self._bytes.device} is not CUDA memory.")
        return {
            "version": 3,
            "shape": (self.nbytes,),
            "typestr": "|u1",
            "strides": None,
            "data": (self.ptr, False),
            "stream": self._stream or _LEGACY_DEFAULT_STREAM,
        }

    def __repr__(self) -> str:
        return f"Block({self.nbytes:,} bytes at {self.ptr:#x} on {self._bytes.device})"


class Buffer(DeviceResource[Block]):
    """Lends scratch memory from torch's allocator, on any device::

        with self.scratch.use(x, nbytes) as block:
            library.run(x.data_ptr(), block.ptr, block.nbytes)

    Work queued on the current stream may go on using the block after the `with`, because only that
    stream is given it next.
    """

    def use(self, where: Tensor | torch.device | str, nbytes: int) -> Lease[Block]:
        """A lease on a block of at least `nbytes`. Nearby sizes share one."""
        if isinstance(nbytes, bool) or not hasattr(nbytes, "__index__"):
            raise TypeError(f"Buffer.use: nbytes must be a whole number of bytes, not {nbytes!r}.")
        if nbytes < 0:
            raise ValueError(f"Buffer.use: nbytes cannot be negative, but is {nbytes}.")
        return super().use(where, _round_up(operator.index(nbytes)))

    def build(self, device: torch.device, nbytes: int) -> Block:
        return Block(device, nbytes)

    def plan_nbytes(self, plan: Block) -> int:
        return plan.nbytes


def _round_up(nbytes: int) -> int:
    """To a power of two while waste is cheap, and then to within a quarter."""
    power = 1 << (max(nbytes, _SMALLEST) - 1).bit_length()
    step = power if power <= _DOUBLING_ENDS else power // 8
    return max(step, -(-nbytes // step) * step)
