"""Copying and comparing sources: the tensors and NumPy arrays that a plan depends on.

The extension compares what it can reach directly; the rest comes to `same_contents`.
"""

import zlib
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from devres import _torch
from devres.core import devices

Source: TypeAlias = Tensor | np.ndarray

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def why_unusable(source: Source) -> str | None:
    """What keeps a source from being copied and compared, with the repair."""
    if isinstance(source, np.ndarray):
        if source.dtype.hasobject:
            return "is an array of Python objects. Give it a numeric dtype, or use a tuple"
        if isinstance(source, np.ma.MaskedArray):
            return "is a masked array. Pass its data and its mask as two arrays"
        return None
    if torch.nn.parameter.is_lazy(source):
        return "is not initialised yet. Run its lazy module once first"
    tensor = _torch.unwrap_gradient_tracking(source)
    if _torch.is_transformed(tensor):
        return (
            "is batched by torch.vmap or wrapped by a like transform, and a plan has one value "
            "for it. Loop over the batch instead"
        )
    if _torch.redefines_operations(tensor):
        return (
            f"is a {type(tensor).__name__}, which does not hold its values itself. Pass a plain "
            "tensor; under FSDP, use the resource inside forward"
        )
    if tensor.is_meta:
        return (
            "is on the meta device, so it has no values. Give it some first, as with "
            "model.to_empty(device=...) and load_state_dict"
        )
    if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
        return "is quantized, nested or in an opaque layout. Pass a plain dense tensor"
    if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        return "has had its memory freed. Under FSDP, use the resource inside forward"
    return None


def copy_to(source: Source, device: torch.device) -> Source:
    """A private, contiguous copy. Arrays stay on the host. Call it under `plain_execution`."""
    if isinstance(source, np.ndarray):
        return np.array(source, order="C")
    tensor = _logical(source)
    packing = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
    return tensor.to(device, copy=True, memory_format=packing).data  # `.data` starts at version 0


def alias(copy: Source) -> Source:
    """The same memory behind a second object, which reshaping the first cannot reach."""
    return copy.view() if isinstance(copy, np.ndarray) else copy.detach()


def was_written(copy: Source) -> bool:
    """Whether a torch operation has edited a result of `copy_to`."""
    return isinstance(copy, Tensor) and _torch.version_of(copy) != 0


@_torch.never_compiled
def same_contents(copy: Source, source: object, layout_only: bool = False) -> bool:
    """Whether `source` has the dtype, shape and bits of `copy`."""
    kind: Any = np.ndarray if isinstance(copy, np.ndarray) else Tensor
    if not isinstance(source, kind) or why_unusable(source):
        return False
    if source.dtype != copy.dtype or source.shape != copy.shape:
        return False
    if isinstance(copy, np.ndarray):
        return layout_only or copy.tobytes() == source.tobytes()
    if layout_only or source.layout != copy.layout:
        return source.layout == copy.layout
    with _torch.outside_transforms():
        return all(
            torch.equal(_bits(ours), _bits(theirs.to(ours.device)))
            for ours, theirs in zip(_parts(copy), _parts(_logical(source)), strict=True)
        )


def checksum(copy: Source) -> int:
    """Tells most contents apart, moving only a sample off the device. Never used for a hit."""
    if isinstance(copy, np.ndarray):
        return zlib.crc32(copy.tobytes())
    with devices.plain_execution(copy.device):
        bits = _bits(_parts(copy)[-1]).flatten()
        sample = bits[:: max(1, len(bits) // 64)]
        return hash((copy.shape, bits.sum(dtype=bits.dtype).item(), *sample.tolist()))


def _logical(tensor: Tensor) -> Tensor:
    tensor = _torch.unwrap_gradient_tracking(tensor).detach()
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    return tensor.coalesce() if tensor.is_sparse else tensor.resolve_conj().resolve_neg()


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.is_sparse:
        return tensor.indices(), tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
