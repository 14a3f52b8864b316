"""`python -m devres`: versions, devices, what loads, and how to mend what does not."""

import argparse
import importlib
import logging
import platform
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

import devres
from devres.core import cuda_compare
from devres.cuda import libraries
from devres.nufft import backends


class Library(NamedTuple):
    name: str
    purpose: str
    load: Callable[[], object]
    install: str
    needs_gpu: bool = False


def main() -> None:
    argparse.ArgumentParser(prog="python -m devres", description=__doc__).parse_args()
    logging.getLogger("devres").setLevel(logging.ERROR)  # the report says it all
    for title, lines in ("Versions", _versions), ("Devices", _devices), ("Backends", _backends):
        print(title)
        for line in lines():
            print(f"  {line}", flush=True)  # so that a library that crashes is easy to name


def _versions() -> Iterator[str]:
    if torch.version.cuda:
        build = f"CUDA {torch.version.cuda}"
    else:
        build = f"ROCm {torch.version.hip}" if torch.version.hip else "no CUDA"
    yield _row("devres", devres.__version__)
    yield _row("Python", f"{platform.python_version()} on {sys.platform} {platform.machine()}")
    yield _row("torch", f"{torch.__version__} ({build})")
    yield _row("numpy", np.__version__)


def _devices() -> Iterator[str]:
    yield _row("cpu", f"torch uses {torch.get_num_threads()} threads")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            yield from _gpu(torch.device("cuda", index))
    elif torch.version.cuda or torch.version.hip:
        yield _row("cuda", "none: torch finds no usable GPU")
        yield _row("", "Check CUDA_VISIBLE_DEVICES, and the driver's version with `nvidia-smi`.")
    else:
        yield _row("cuda", "none: this torch was built without CUDA")
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "cuda":
        for index in range(torch.accelerator.device_count()):
            yield _row(f"{other.type}:{index}", "NUFFTs go through the host")


def _gpu(device: torch.device) -> Iterator[str]:
    try:
        about = torch.cuda.get_device_properties(device)
        with torch.cuda.device(device):
            problem = cuda_compare.kernel_problem(device)
    except RuntimeError as error:
        yield _row(str(device), f"unusable: {_one_line(error)}")
        return
    size = f"{about.total_memory / 2**30:.0f} GiB"
    yield _row(str(device), f"{about.name}, {size}, capability {about.major}.{about.minor}")
    if problem is None:
        yield _row("", "The compare kernel passed its self-check.")
    else:
        yield _row("", f"torch compares sources here, more slowly: {problem}")


def _libraries() -> Iterator[Library]:
    for name in backends.NAMES:
        plan = importlib.import_module(f"{backends.__name__}.{name}").Plan
        needs_gpu = name == "cufinufft"
        purpose = f"NUFFTs on {'CUDA' if needs_gpu else 'the CPU'}"
        yield Library(name, purpose, plan.load, plan.install, needs_gpu)
    yield Library(
        "pyfftw",
        "faster Nufft.normal on the CPU",
        lambda: importlib.import_module("pyfftw"),
        "pip install pyfftw",
    )
    yield Library("cupy", "devres.cuda", libraries.load_all, libraries.install_command(), True)


def _backends() -> Iterator[str]:
    for library in _libraries():
        idle = (
            ", but there is no GPU" if library.needs_gpu and not torch.cuda.is_available() else ""
        )
        try:
            library.load()
        except Exception as error:  # a broken install can raise anything
            yield _row(library.name, f"does not load ({library.purpose}{idle})")
            yield _row("", f"Why: {_one_line(error)}")
            yield _row("", f"Mend: {library.install}")
        else:
            version = getattr(sys.modules[library.name], "__version__", "")
            yield _row(library.name, f"{version} loads ({library.purpose}{idle})")


def _row(name: str, text: str) -> str:
    return f"{name:<11}{text}"


def _one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error) or type(error).__name__, 300)


if __name__ == "__main__":
    main()
