"""The preloaded library's controls, and the queue that the Python parts send their work through."""

import ctypes
import itertools
import os
import traceback
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p
from functools import cache
from pathlib import Path


class Access(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("nbytes", c_size_t), ("writes", c_bool))


Hook = CFUNCTYPE(c_int)
_Run = CFUNCTYPE(None, c_long)

_SIGNATURES = {
    "double_take_violations": (c_char_p,),
    "double_violation": (None, c_char_p),
    "double_calls": (c_long, c_char_p),
    "double_set_hook": (None, c_char_p, Hook),
    "double_set_capacity": (None, c_int, c_size_t),
    "double_set_kernel": (None, c_char_p, c_void_p),
    "double_require_idle": (c_int, c_void_p, c_size_t, c_char_p),
    "double_in_use": (c_int, c_void_p, c_size_t),
    "double_is_capturing": (c_int, c_void_p),
    "double_enqueue": (c_int, c_int, c_void_p, c_char_p, POINTER(Access), c_int, _Run, c_long),
    "cudaMalloc": (c_int, POINTER(c_void_p), c_size_t),
    "cudaStreamSynchronize": (c_int, c_void_p),
    "double_release": (c_int, c_void_p, c_char_p),
}


def build_folder():
    return Path(os.environ["CUDA_DOUBLE_BUILD"])


@cache
def library():
    loaded = ctypes.CDLL(build_folder() / "libcuda.so.1")
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def violation(text):
    library().double_violation(text.encode())


_recorded = {}
_tokens = itertools.count()


@_Run
def _replay(token):
    try:
        _recorded[token]()
    except Exception:  # ctypes would swallow it
        violation(f"failed replay: {traceback.format_exc(limit=-1)!r}")


def is_capturing(stream):
    return bool(stream and library().double_is_capturing(stream))


def book(device, stream, label, accesses, replay=None):
    """Check and record (start, nbytes, writes) ranges; a graph will call `replay`. 0 if allowed."""
    token = next(_tokens)
    if replay is not None:
        _recorded[token] = replay
    return library().double_enqueue(
        device,
        stream,
        label.encode(),
        (Access * len(accesses))(*accesses),
        len(accesses),
        _Run() if replay is None else _replay,
        token,
    )
