"""`python -m devres`: versions, devices, what loads, and how to mend what does not."""

import argparse
import logging
import platform
import sys
import textwrap
from collections.abc import Iterator

import numpy as np
import torch

import devres
from devres.core import cuda_compare, devices
from devres.cuda import libraries
from devres.nufft import backends
from devres.nufft.convolution.ffts import PYFFTW


def main() -> None:
    argparse.ArgumentParser(prog="python -m devres", description=__doc__).parse_args()
    logging.getLogger("devres").setLevel(logging.ERROR)  # the report says it all
    sections = {"Versions": _versions, "Devices": _devices, "Optional libraries": _libraries}
    for title, lines in sections.items():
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
    for device in devices.HOST, *devices.accelerators():
        if device.type == "cpu":
            yield _row("cpu", f"torch uses {torch.get_num_threads()} threads")
        elif device.type == "cuda":
            yield from _gpu(device)
        else:
            precision = "single and double" if devices.has_float64(device) else "only single"
            yield _row(str(device), f"{precision} precision")
        yield _row("", f'NUFFTs use backend="{backends.choose(device)}".')
    if torch.cuda.is_available():
        return
    if torch.version.cuda or torch.version.hip:
        yield _row("cuda", "none: torch finds no usable GPU")
        yield _row("", "Check CUDA_VISIBLE_DEVICES, and the driver's version with `nvidia-smi`.")
    else:
        yield _row("cuda", "none: this torch was built without CUDA")


def _gpu(device: torch.device) -> Iterator[str]:
    try:
        about = torch.cuda.get_device_properties(device)
        with torch.cuda.device(device):
            problem = cuda_compare.kernel_problem(device)
    except RuntimeError as error:
        yield _row(str(device), f"unusable: {textwrap.shorten(str(error), 300)}")
        return
    size = f"{about.total_memory / 2**30:.0f} GiB"
    yield _row(str(device), f"{about.name}, {size}, capability {about.major}.{about.minor}")
    if problem is None:
        yield _row("", "The compare kernel passed its self-check.")
    else:
        yield _row("", f"torch compares sources here, more slowly: {problem}")


def _libraries() -> Iterator[str]:
    for_nufft = [plan.library for name, plan in backends.BACKENDS.items() if name != "torch"]
    for library in *for_nufft, PYFFTW, libraries.CUFFT:
        purpose = library.purpose
        if library.needs_gpu and not torch.cuda.is_available():
            purpose += ", but there is no GPU"
        if problem := library.problem():
            yield _row(library.name, f"does not load ({purpose})")
            yield _row("", f"Why: {textwrap.shorten(problem, 300)}")
            yield _row("", f"Mend: {library.install}")
        else:
            version = getattr(sys.modules[library.name], "__version__", "")
            yield _row(library.name, f"{version} loads ({purpose})")


def _row(name: str, text: str) -> str:
    return f"{name:<11}{text}"


if __name__ == "__main__":
    main()
