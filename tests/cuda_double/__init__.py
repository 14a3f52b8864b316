"""Two pretend GPUs under real CUDA torch, CuPy and cufinufft. README.md here explains it."""

import ctypes
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.cuda_double import binding

ACTIVE = "CUDA_DOUBLE_BUILD" in os.environ
HOST_KERNEL_HEADER = Path(__file__).parent / "native" / "host_kernel.h"

_DEFAULT_CAPACITY = 2**32


def take_violations():
    """The rules broken since the last call. Any left at exit make the process fail."""
    return binding.library().double_take_violations().decode().splitlines()


def calls(name):
    """How often an entry point has been called. Also counts "copy to host" and "copy to device"."""
    return binding.library().double_calls(name.encode())


def waits():
    """How often the host has waited for, or asked after, work on a device."""
    names = ("cudaStreamSynchronize", "cuStreamSynchronize", "cudaDeviceSynchronize")
    return sum(map(calls, (*names, "cudaEventSynchronize", "cudaStreamQuery", "copy to host")))


def initialised():
    """Whether anything has called into CUDA, which would make it useless to a forked child."""
    return bool(binding.library().double_initialised())


def touched(device):
    """Whether this process has a context on the device with this index."""
    return bool(binding.library().double_touched(device))


def context():
    """The index of the device whose context is current on this thread, or -1."""
    return binding.library().double_context()


def in_use(tensor):
    """Whether work on a tensor's memory might still be running, for all the host knows."""
    return bool(binding.library().double_in_use(tensor.data_ptr(), tensor.nbytes))


def live_cufft_plans():
    return binding.library().double_live_cufft_plans()


def live_cufinufft_plans():
    from tests.cuda_double import libcufinufft

    return list(libcufinufft.plans.values())


@contextmanager
def hook(name, function):
    """Call `function` on entry to an entry point, which fails with its result unless that is 0."""
    callback = binding.Hook(function)
    binding.library().double_set_hook(name.encode(), callback)
    try:
        yield
    finally:
        binding.library().double_set_hook(name.encode(), binding.Hook())


@contextmanager
def capacity(device, nbytes):
    binding.library().double_set_capacity(device, nbytes)
    try:
        yield
    finally:
        binding.library().double_set_capacity(device, _DEFAULT_CAPACITY)


@contextmanager
def kernel(source, name):
    """Allow launches of a kernel, which run its source on the host. On a real GPU, do nothing."""
    if not ACTIVE:
        yield
        return
    export = f"host_kernel::Kernel described = HOST_KERNEL({name});"
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, f"{name}.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", built]
        command += ["-include", HOST_KERNEL_HEADER, "-x", "c++", "-"]
        subprocess.run(command, input=f"{source}\n{export}\n", text=True, check=True)
        described = ctypes.c_char.in_dll(ctypes.CDLL(built), "described")
    binding.library().double_set_kernel(name.encode(), ctypes.addressof(described))
    try:
        yield
    finally:
        binding.library().double_set_kernel(name.encode(), None)
