"""Types 1 and 2 from stock torch operations, for any device.

The plan is the sparse matrix that interpolates from the oversampled grid to the points, and
`embedding_bag` multiplies by it. Each direction has its own copy, stored by rows, so every sum is
gathered by one thread in a fixed order: nothing needs atomics, and results repeat bit for bit. The
images of a batch lie innermost, so that each weight is read once for all of them.

Points are sorted by cell and cut into chunks, each of which touches one slab of the grid. The plan
keeps the matrices of as many chunks as its memory allows, and computes the others on every call.
A warm call knows every size beforehand, so it never waits for the device.
"""

import functools
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from devres._libraries import Library
from devres.core import devices, is_out_of_memory, retry_if_out_of_memory
from devres.nufft import host
from devres.nufft.backends import gridding
from devres.nufft.backends.base import LibraryPlan, Spec

logger = logging.getLogger("devres")

# Entries of the matrix in one chunk, and the bytes that each takes while it is being computed.
_CHUNK_ENTRIES, _WORK_PER_ENTRY = 2**23, 50
# The grids and samples of images that are transformed together.
_GROUP_NBYTES = 2**29
# Thousands of points meet in the central cells of a radial scan. One running sum over them would
# lose digits, and leave one thread of a GPU working alone, so they are summed in pieces.
_LONGEST_SUM = 128

Result = TypeVar("Result")
Index = tuple[EllipsisType | slice, ...]


class Sums(NamedTuple):
    """A sparse matrix by rows: row r sums the entries from `starts[r]` to `starts[r + 1]`."""

    columns: Tensor
    starts: Tensor
    weights: Tensor | None  # None for all ones

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def __call__(self, table: Tensor) -> Tensor:
        return embedding_bag(
            self.columns,
            table,
            self.starts,
            mode="sum",
            per_sample_weights=self.weights,
            include_last_offset=True,
        )


@dataclass
class Chunk:
    points: slice  # of the sorted points
    first_cell: int
    cells: int  # in its slab, which may wrap around the end of the grid
    longest_sum: int | None = None  # into one cell, once it is known
    to_points: Sums | None = None
    to_cells: list[Sums] | None = None  # applied one after another

    @property
    def nbytes(self) -> int:
        return sum(sums.nbytes for sums in (self.to_points, *(self.to_cells or ())) if sums)


class Plan(LibraryPlan):
    library = Library("torch", "NUFFTs on any device", "pip install torch", lambda: torch)
    device_type = None
    has_type3 = False
    two_way = True
    any_batch = True
    least_length = 1
    limit = "2**31 cells once every axis is half as long again"
    exact_points = (torch.float32, torch.float64)

    def __init__(self, spec: Spec, points: Tensor, targets: Tensor | None = None) -> None:
        self._spec, self._device = spec, spec.device or points.device
        self._real = spec.dtype.to_real()
        self._count = points.shape[1]
        # An axis of length 1 has only mode 0, which is the same at every point.
        axes = [axis for axis, size in enumerate(spec.shape) if size > 1] or [0]
        self._shape = tuple(spec.shape[axis] for axis in axes)
        window = gridding.choose(self._shape, self._count, spec.eps, torch.finfo(self._real).eps)
        self._width, self._neighbours = window.width, window.width ** len(axes)
        self._grid = gridding.grid_for(self._shape, window.oversampling)
        self._cells = math.prod(self._grid)
        if self._device == devices.HOST:
            host.require_memory(3 * self._cells * spec.dtype.itemsize, "This NUFFT")
            host.note_threads(torch.get_num_threads())
        self._coefficients = self._upload(window.coefficients)
        self._scale = self._inverse_taper(window)
        self._corners = _corners(self._shape, self._grid, spec.fft_order)
        periods = spec.periods or (2 * math.pi,) * len(spec.shape)
        self._sort(points, axes, periods)

        self._image_nbytes = (self._cells + self._count) * spec.dtype.itemsize
        self._was_captured = False
        self._start_afresh()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        held = self._first, self._positions, self._order, self._unsort, self._scale
        return sum(each.nbytes for each in (*held, *self._chunks))

    # Planning

    def _upload(self, values: np.ndarray) -> Tensor:
        on_host = torch.tensor(values, dtype=self._real, device="cpu")
        return on_host.to(self._device)

    def _range(self, stop: int, step: int = 1) -> Tensor:
        return torch.arange(0, stop, step, dtype=torch.int32, device=self._device)

    def _inverse_taper(self, window: gridding.Window) -> Tensor:
        factors = []
        for size, length in zip(self._shape, self._grid, strict=True):
            modes = np.arange(size) - size // 2
            modes = np.fft.ifftshift(modes) if self._spec.fft_order else modes
            factors.append(self._upload(1 / window.taper(2 * math.pi / length * modes)))
        return functools.reduce(lambda outer, inner: outer[..., None] * inner, factors)

    def _sort(self, points: Tensor, axes: list[int], periods: tuple[float, ...]) -> None:
        """Find the first cell of each point's window, and its position from -1 to 1 within."""
        # Single precision would move the points, by more the longer the axis.
        points = (points if devices.has_float64(points.device) else points.cpu()).double()
        firsts, positions = [], []
        for axis, length in zip(axes, self._grid, strict=True):
            start = points[axis] * (length / periods[axis]) - self._width / 2
            first = start.ceil()
            positions.append((2 * (start - first) + 1).to(self._real))
            firsts.append(first.remainder_(length).int())
        key = firsts[0]
        for first, length in zip(firsts[1:], self._grid[1:], strict=True):
            key = key * length + first
        order = key.sort(stable=True).indices
        in_order = (torch.stack([row[order] for row in rows]) for rows in (firsts, positions))
        self._first, self._positions = (each.to(self._device) for each in in_order)
        self._order = order.int().to(self._device)
        # Sums of one row each, which on the CPU are quicker than `index_select`.
        self._unsort = Sums(self._order.sort().indices.int(), self._range(self._count + 1), None)

    def _start_afresh(self) -> None:
        self._cut(_CHUNK_ENTRIES)
        self._gave_up = False
        try:
            retry_if_out_of_memory(self._keep_matrices, self._device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._drop_matrices()

    def _cut(self, entries: int) -> None:
        """Make chunks of equal size, of about that many entries at most."""
        step = math.ceil(self._count / math.ceil(self._count * self._neighbours / entries))
        if step == self._count:
            chunks = [Chunk(slice(0, step), 0, self._cells)]
        else:
            planes, plane = self._first[0], self._cells // self._grid[0]
            lowest = planes[::step].tolist()
            highest = [*planes[step - 1 : -1 : step].tolist(), int(planes[-1])]
            chunks = [
                Chunk(
                    slice(start, start + step),
                    low * plane,
                    min(self._cells, (high - low + self._width) * plane),
                )
                for start, low, high in zip(
                    range(0, self._count, step), lowest, highest, strict=True
                )
            ]
        self._chunks, self._chunk_entries = chunks, step * self._neighbours

    def _keep_matrices(self) -> None:
        """For as many chunks as `spare_nbytes` has room for."""
        least_nbytes = 2 * self._chunk_entries * (4 + self._real.itemsize)
        room = self._spec.spare_nbytes - self.nbytes
        for chunk in self._chunks:
            if chunk.to_points is not None:
                continue
            if least_nbytes > room:
                return
            if self._device == devices.HOST:
                host.require_memory(_WORK_PER_ENTRY * self._chunk_entries, "A NUFFT's matrix")
            to_points = self._to_points(chunk)
            chunk.to_cells, chunk.to_points = self._to_cells(chunk, to_points), to_points
            room -= chunk.nbytes
            if room < 0:
                chunk.to_cells = chunk.to_points = None

    def _drop_matrices(self) -> None:
        for chunk in self._chunks:
            chunk.to_cells = chunk.to_points = None
        logger.warning(
            "%s is short of memory, so a NUFFT of shape %s with %d points computes its weights on "
            "every call, which is slower. Once there is room, devres.registry.clear() ends that.",
            self._device,
            self._spec.shape,
            self._count,
        )

    def _to_points(self, chunk: Chunk) -> Sums:
        """The matrix from the whole grid to the chunk's points."""
        positions = self._positions[:, None, chunk.points]
        # By Horner's rule, with the points innermost so that the loops are long.
        along = self._coefficients[-1, :, None]
        for row in self._coefficients[:-1].flip(0):
            along = torch.addcmul(row[:, None], along, positions)
        offsets = self._range(self._width)
        cells = weights = None
        for first, length, factors in zip(self._first, self._grid, along, strict=True):
            near = (first[chunk.points, None] + offsets) % length
            factors = factors.T.contiguous()
            if cells is None or weights is None:
                cells, weights = near, factors
            else:
                cells = ((cells * length)[:, :, None] + near[:, None]).flatten(1)
                weights = (weights[:, :, None] * factors[:, None]).flatten(1)
        assert cells is not None and weights is not None
        starts = self._range(cells.numel() + 1, self._neighbours)
        return Sums(cells.flatten(), starts, weights.flatten())

    def _to_cells(self, chunk: Chunk, to_points: Sums) -> list[Sums]:
        """The transpose, from all points in their given order to the chunk's slab."""
        assert to_points.weights is not None
        cells = to_points.columns
        if chunk.first_cell:
            cells = (cells - chunk.first_cell) % self._cells
        cells, order = cells.sort(stable=True)
        starts = torch.searchsorted(cells, self._range(chunk.cells + 1), out_int32=True)
        del cells
        owners = self._order[chunk.points, None].expand(-1, self._neighbours).flatten()
        columns = owners.index_select(0, order)
        weights: Tensor | None = to_points.weights.index_select(0, order)
        if chunk.longest_sum is None and not devices.is_capturing(self._device):
            chunk.longest_sum = int(starts.diff().max())
        longest = chunk.longest_sum or len(columns)

        # Cutting the entries at every multiple of a length leaves no row longer than that, and a
        # number of pieces that is known beforehand. The next matrix adds up each row's pieces.
        matrices = []
        while longest > _LONGEST_SUM:
            cuts = self._range(len(columns), _LONGEST_SUM)
            pieces = torch.cat([starts, cuts]).sort().values
            matrices.append(Sums(columns, pieces, weights))
            starts = self._range(len(starts)) + (starts + (_LONGEST_SUM - 1)) // _LONGEST_SUM
            columns, weights = self._range(len(pieces) - 1), None
            longest = longest // _LONGEST_SUM + 2
        return [*matrices, Sums(columns, starts, weights)]

    # Transforms

    def execute(self, data: Tensor, out: Tensor) -> None:
        self._run(data, out, self._spec.kind == 2, self._spec.sign)

    def execute_adjoint(self, data: Tensor, out: Tensor) -> None:
        self._run(data, out, self._spec.kind == 1, -self._spec.sign)

    def new_output(self, data: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._making_room(lambda: data.new_empty(shape))

    def _run(self, data: Tensor, out: Tensor, to_points: bool, sign: int) -> None:
        """Transform a group of images at a time, or fewer if memory runs out."""
        if self._gave_up and not devices.is_capturing(self._device):
            self._start_afresh()  # an earlier call's economies were in vain, and need not last
        modes, values = (data, out) if to_points else (out, data)
        modes, values = modes.view(-1, *self._shape), values.view(-1, self._count)
        transform = self._type2 if to_points else self._type1
        group, done = min(len(modes), _GROUP_NBYTES // self._image_nbytes), 0
        self._was_captured |= devices.is_capturing(self._device)
        while group > 1 and done < len(modes):
            try:
                transform(modes[done : done + group], values[done : done + group], sign)
                done += group
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                group //= 2
        for index in range(done, len(modes)):
            image = slice(index, index + 1)
            self._making_room(functools.partial(transform, modes[image], values[image], sign))

    def _making_room(self, attempt: Callable[[], Result]) -> Result:
        """While memory runs out, idle plans go, and then this one economises."""
        if devices.is_capturing(self._device):
            return attempt()
        while True:
            try:
                return retry_if_out_of_memory(attempt, self._device)
            except Exception as error:
                if not (is_out_of_memory(error) and self._economise()):
                    raise

    def _economise(self) -> bool:
        """Give up the matrices, or else compute them in smaller chunks. False if neither helps."""
        if self._was_captured:  # the graph reads the matrices on every replay
            return False
        if self._chunks[0].to_points is not None:
            self._drop_matrices()
            return True
        # A call holds two copies of an image's grid or samples anyway, so chunks that are smaller
        # than one would only delay the error.
        work_nbytes = _WORK_PER_ENTRY * self._chunk_entries
        if 2 * work_nbytes > self._image_nbytes and len(self._chunks) < self._count:
            self._cut(math.ceil(self._chunk_entries / 4))
            return True
        self._gave_up = True
        return False

    def _type2(self, modes: Tensor, values: Tensor, sign: int) -> None:
        grid = modes.new_zeros(len(modes), *self._grid)
        for in_modes, in_grid in self._corners:
            torch.mul(modes[in_modes], self._scale[in_modes], out=grid[in_grid])
        grid = self._fft(grid, sign)
        table = _as_table(grid.flatten(1))
        del grid
        parts = [(chunk.to_points or self._to_points(chunk))(table) for chunk in self._chunks]
        del table
        table = parts[0] if len(parts) == 1 else torch.cat(parts)
        del parts
        _from_table(self._unsort(table), values)

    def _type1(self, modes: Tensor, values: Tensor, sign: int) -> None:
        samples = _as_table(values)
        if len(self._chunks) == 1:
            table = self._spread(self._chunks[0], samples)
        else:
            table = samples.new_zeros(self._cells, samples.shape[1])
            for chunk in self._chunks:
                slab = self._spread(chunk, samples)
                inside = min(chunk.cells, self._cells - chunk.first_cell)
                table.narrow(0, chunk.first_cell, inside).add_(slab[:inside])
                table[: chunk.cells - inside].add_(slab[inside:])
                del slab
        del samples
        grid = modes.new_empty(len(modes), *self._grid)
        _from_table(table, grid.flatten(1))
        del table
        grid = self._fft(grid, sign)
        for in_modes, in_grid in self._corners:
            torch.mul(grid[in_grid], self._scale[in_modes], out=modes[in_modes])

    def _spread(self, chunk: Chunk, table: Tensor) -> Tensor:
        for sums in chunk.to_cells or self._to_cells(chunk, self._to_points(chunk)):
            table = sums(table)
        return table

    def _fft(self, grid: Tensor, sign: int) -> Tensor:
        # Neither scales: each `norm` names the other direction as the one that does.
        fft, norm = (torch.fft.fftn, "backward") if sign < 0 else (torch.fft.ifftn, "forward")
        result: Tensor = fft(grid, dim=tuple(range(1, grid.ndim)), norm=norm)
        return result

    @staticmethod
    def supports(shape: tuple[int, ...]) -> bool:
        long_axes = tuple(size for size in shape if size > 1)
        return math.prod(gridding.grid_for(long_axes, 1.5)) <= gridding.MAX_CELLS

    @staticmethod
    def least_eps(shape: tuple[int, ...], dtype: torch.dtype) -> float:
        return max(2e-13, LibraryPlan.least_eps(shape, dtype))

    @staticmethod
    def rounding_per_neighbour(spec: Spec) -> float:
        return 0.0


def _corners(
    shape: tuple[int, ...], grid: tuple[int, ...], fft_order: bool
) -> list[tuple[Index, Index]]:
    """Where each block of modes lies in the data, and in which corner of the grid."""
    halves = []
    for size, length in zip(shape, grid, strict=True):
        below, above = size // 2, size - size // 2
        positive = slice(0, above) if fft_order else slice(below, size)
        negative = slice(above, size) if fft_order else slice(0, below)
        halves.append([(positive, slice(0, above)), (negative, slice(length - below, length))])
    return [
        ((..., *(half[0] for half in corner)), (..., *(half[1] for half in corner)))
        for corner in itertools.product(*halves)
    ]


# Both transpose with an extra axis, since torch's special path for matrices is slow on narrow ones.


def _as_table(batch: Tensor) -> Tensor:
    """From complex `(B, rows)` to real `(rows, 2B)`."""
    return torch.view_as_real(batch.T[None].contiguous()).view(-1, 2 * len(batch))


def _from_table(table: Tensor, batch: Tensor) -> None:
    batch[None].copy_(torch.view_as_complex(table.view(1, len(table), -1, 2)).mT)
