"""Prepares the kernel that compares a source with its snapshot on a CUDA device.

The kernel ships as PTX, which the driver compiles for whichever GPU it has, so users need no
toolkit. Lookups use it only once it has given the right answers on that device; until then, and
if it never does, they fall back to torch's comparison.
"""

import logging
import os
import threading
from pathlib import Path

import torch

from devres import _native

_log = logging.getLogger("devres")

_PACKAGE = Path(__file__).parent
_PTX_IN_WHEEL = _PACKAGE / "cuda_src" / "compare.ptx"
_PTX_IN_CHECKOUT = _PACKAGE.parent.parent / "csrc" / "cuda" / "compare.ptx"

# Several blocks' worth, and odd, so that whole words are followed by loose bytes.
_PROBE_NBYTES = 10_007
# Offsets of the two probes that make the kernel read 16, 4 and 1 bytes at a time.
_PROBE_OFFSETS = ((3, 3), (1, 5), (0, 1))

# Why torch's comparison serves on each prepared device; None where the kernel does.
_problems: dict[int, str | None] = {}
# One per device, so that waiting for one device's stream holds up no other.
_locks: dict[int, "threading.RLock"] = {}


def prepare_device(device: torch.device) -> None:
    """Load and check the kernel, once per device. Call it outside graph capture."""
    with _locks.setdefault(device.index, threading.RLock()):
        if device.index in _problems:
            return
        try:
            _load_and_check(device)
        except _NotNow:
            return
        except (OSError, RuntimeError) as error:
            _problems[device.index] = str(error)
            level = logging.INFO if torch.version.hip else logging.WARNING  # nothing to mend there
            _log.log(level, "comparing sources on %s with torch, more slowly: %s", device, error)
        else:
            _problems[device.index] = None


def kernel_problem(device: torch.device) -> str | None:
    """Why torch's comparison serves on this device, or None if the kernel does."""
    prepare_device(device)
    return _problems.get(device.index, "there was no memory for the kernel's self-check")


class _NotNow(Exception):
    """The check could not be made, and the next miss will try again."""


def _load_and_check(device: torch.device) -> None:
    if torch.version.hip:
        raise RuntimeError("the compare kernel needs NVIDIA's driver, and this torch is for ROCm")
    stream = torch.cuda.current_stream(device).cuda_stream  # also initialises the driver
    _native.cuda_attach(device.index)
    ptx = _PTX_IN_CHECKOUT if _PTX_IN_CHECKOUT.exists() else _PTX_IN_WHEEL
    _native.cuda_load_compare(device.index, ptx.read_bytes())
    _check_kernel(device, stream)
    _native.cuda_trust_compare(device.index, True)


def _check_kernel(device: torch.device, stream: int) -> None:
    pattern = bytes(range(1, 252)) * (_PROBE_NBYTES // 251 + 1)

    def upload(offset: int, margin: int, changed: int | None = None) -> torch.Tensor:
        # The margins differ between the probes, so reading beyond either end shows.
        probe = bytearray([margin] * offset) + pattern[:_PROBE_NBYTES] + bytes([margin] * 16)
        if changed is not None:
            probe[offset + changed] ^= 0x80
        try:
            uploaded = torch.frombuffer(probe, dtype=torch.uint8).to(device)
        except torch.OutOfMemoryError:
            raise _NotNow from None
        if type(uploaded) is not torch.Tensor:  # a tracer's, with no memory behind its pointer
            raise _NotNow
        return uploaded

    for left_offset, right_offset in _PROBE_OFFSETS:
        left = upload(left_offset, 0)
        # The equal case comes last, where a flag left set would show.
        for changed in (0, _PROBE_NBYTES // 2, _PROBE_NBYTES - 1, None):
            right = upload(right_offset, 255, changed)
            equal = _native.cuda_compare(
                device.index,
                stream,
                left.data_ptr() + left_offset,
                right.data_ptr() + right_offset,
                _PROBE_NBYTES,
            )
            if equal is None:
                raise RuntimeError("the compare kernel did not run")
            if equal != (changed is None):
                raise RuntimeError("the compare kernel gave a wrong answer in its self-check")


def _reset_after_fork() -> None:
    _locks.clear()  # their holders may not have survived
    _problems.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
