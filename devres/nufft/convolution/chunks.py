"""Work on images and coils a few at a time, so that memory does not grow with their number."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from devres.core import is_out_of_memory, retry_if_out_of_memory
from devres.nufft.checks import moved

Region = tuple[slice, ...]

# Elements of torch's temporaries per chunk. A device needs large chunks to be kept busy.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 2**15, 2**24


class Operands(NamedTuple):
    """Those of a whole call, or of a chunk of it."""

    images: Tensor  # (*batch, K, *shape)
    maps: Tensor | None  # (*batch, C, *shape), where any axis of the batch may have size 1
    out: Tensor  # like the images, and contiguous
    batch_ndim: int
    region: Region = ()  # where a chunk lies in the batch, unless it is all of it
    add: bool = False  # whether `out` holds the sum over earlier coils

    @property
    def coils(self) -> int:
        return 1 if self.maps is None else self.maps.shape[self.batch_ndim]

    def fill(self, apply: Callable[[Tensor], Tensor]) -> None:
        """out (+)= Σ_c conj(S_c)·apply(S_c·images). `apply` gets `(*batch, C, K, *shape)`."""
        axis = self.batch_ndim
        if self.maps is None:
            self.out.copy_(apply(self.images.unsqueeze(axis)).squeeze(axis))
            return
        maps = self.maps.unsqueeze(axis + 1)
        total = apply(self.images.unsqueeze(axis) * maps).mul_(maps.conj()).sum(axis)
        (self.out.add_ if self.add else self.out.copy_)(total)


def chunk_size(images: Tensor, elements_per_image: int) -> int:
    return max(1, (_HOST_ELEMENTS if images.is_cpu else _DEVICE_ELEMENTS) // elements_per_image)


def in_chunks(
    work: Callable[[Operands], None], whole: Operands, size: int, singly: int = 0
) -> None:
    """Give `work` at most `size` pairs of image and coil at a time, and fewer if memory runs out.

    A chunk never spans the first `singly` axes of the batch.
    """
    sizes = (*whole.images.shape[: whole.batch_ndim], whole.coils)
    size = min(size, math.prod(sizes[singly:]))

    def attempt() -> None:
        for chunk in [whole] if size == math.prod(sizes) else _split(whole, sizes, size):
            maps = None if chunk.maps is None else moved(chunk.maps, chunk.images)
            work(chunk._replace(maps=maps))

    while size > 1:
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        size //= 2
    return retry_if_out_of_memory(attempt, whole.images.device)


def _split(whole: Operands, sizes: tuple[int, ...], most: int) -> Iterator[Operands]:
    """In order, and so that each chunk of a contiguous tensor is contiguous."""
    axes = []
    for size in reversed(sizes):
        step = max(1, most)
        axes.append([slice(first, first + step) for first in range(0, size, step)])
        most //= size
    for region in itertools.product(*reversed(axes)):
        batch, add = region[:-1], region[-1].start > 0
        maps = None if whole.maps is None else part(whole.maps, region)
        yield Operands(whole.images[batch], maps, whole.out[batch], whole.batch_ndim, batch, add)


def part(tensor: Tensor, region: Region) -> Tensor:
    """What goes with that region of the batch. An axis of size 1 goes with all of it."""
    if not region:
        return tensor
    pairs = zip(region, tensor.shape, strict=False)
    return tensor[tuple(some if size > 1 else slice(None) for some, size in pairs)]
