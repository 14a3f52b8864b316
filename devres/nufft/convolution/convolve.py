"""Σ_c conj(S_c)·(kernel ⊛ S_c·x): by the extension on the CPU, and by torch on other devices."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from devres.core import as_array
from devres.nufft import host
from devres.nufft.convolution.chunks import Operands, chunk_size, in_chunks, part
from devres.nufft.convolution.workspace import ToeplitzWorkspaces, layout_for

# Ctrl-C is seen only between native calls. This is about a tenth of a second of one thread.
_PIXELS_PER_CALL = 2**22


def convolve(
    workspaces: ToeplitzWorkspaces,
    planes: Tensor,
    matrix: np.ndarray,
    fft_order: bool,
    whole: Operands,
) -> None:
    """`planes` and `matrix` are a kernel's. The planes have a batch, as the maps do."""
    images, axis = whole.images, whole.batch_ndim
    channels, shape = images.shape[axis], tuple(images.shape[axis + 1 :])
    if not images.is_cpu:

        def on_device(chunk: Operands) -> None:
            own = part(planes, chunk.region).unsqueeze(axis)
            chunk.fill(functools.partial(_convolve_with_torch, own, matrix, shape, fft_order))

        size = chunk_size(images, channels * math.prod(planes.shape[axis + 1 :]))
        return in_chunks(on_device, whole, size)

    size = max(1, _PIXELS_PER_CALL // (channels * math.prod(shape))) * host.thread_count()
    batch = min(math.prod(images.shape[:axis]), max(1, size // whole.coils))
    layout = layout_for(shape, images.dtype, batch, whole.coils, channels)
    with workspaces.use(images, layout) as workspace:

        def on_host(chunk: Operands) -> None:
            maps = None if chunk.maps is None else _array(chunk.maps.to(images.dtype))
            own, out = part(planes, chunk.region).numpy(), chunk.out.numpy()
            workspace.apply(own, matrix, _array(chunk.images), maps, out, chunk.add, fft_order)

        return in_chunks(on_host, whole, size)


def work_nbytes(images: Tensor, shape: tuple[int, ...], channels: int) -> int:
    """The least that `convolve` keeps in a plan. Devices take their work memory from torch."""
    return layout_for(shape, images.dtype, 1, 1, channels).nbytes if images.is_cpu else 0


def _array(tensor: Tensor) -> np.ndarray:
    """Contiguous, and aligned: a tensor made from a file's bytes may start at any address."""
    array = as_array(tensor)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _convolve_with_torch(
    planes: Tensor, matrix: np.ndarray, shape: tuple[int, ...], fft_order: bool, images: Tensor
) -> Tensor:
    """Axis by axis, so that no FFT is spent on rows that are all padding or will be cut."""
    axes = range(-len(shape), 0)
    if fft_order:
        images = torch.fft.fftshift(images, tuple(axes))
    for axis in axes:
        images = torch.fft.fft(images, planes.shape[axis], axis)
    images = _mix(planes, matrix, images, -len(shape) - 1)
    for axis in reversed(axes):
        images = torch.fft.ifft(images, dim=axis, norm="forward").narrow(axis, 0, shape[axis])
    return torch.fft.ifftshift(images, tuple(axes)) if fft_order else images


def _mix(planes: Tensor, matrix: np.ndarray, spectra: Tensor, axis: int) -> Tensor:
    """The kernel's matrix times the channels, which lie along `axis`. It may overwrite them."""

    def element(real: int, imag: int, sign: int) -> Tensor:
        first = planes.select(axis, real)
        return torch.complex(first, sign * planes.select(axis, imag)) if sign else first

    rows = matrix.tolist()
    if len(rows) == 1:
        return spectra.mul_(element(*rows[0][0]).unsqueeze(axis))
    mixed = torch.zeros_like(spectra)
    for total, row in zip(mixed.unbind(axis), rows, strict=True):
        for spectrum, entry in zip(spectra.unbind(axis), row, strict=True):
            total.addcmul_(spectrum, element(*entry))
    return mixed
