"""Compiles the simulated device against the installed torch, once, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from devres.testing.simulation import _torch

_TORCH = Path(torch.__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def load() -> ctypes.CDLL:
    """The loaded backend. Loading alone changes nothing in torch."""
    backend = ctypes.CDLL(str(compiled(source_folder(), cache_folder())))
    backend.sim_autograd_has_started.restype = ctypes.c_bool
    backend.sim_set_like_mps.argtypes = [ctypes.c_int, ctypes.c_bool]
    backend.sim_set_capacity.argtypes = [ctypes.c_int, ctypes.c_int64]
    backend.sim_open_log.restype = ctypes.c_int64
    backend.sim_read_log.argtypes = [ctypes.c_int64, ctypes.c_void_p]
    backend.sim_read_log.restype = ctypes.c_bool
    return backend


def source_folder() -> Path:
    installed = Path(__file__).with_name("src")
    return installed if installed.is_dir() else Path(__file__).parents[3] / "csrc" / "simulated"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devres"


def compiled(sources: Path, cache: Path) -> Path:
    """The path of the library for these sources and this torch, compiled if need be."""
    target = cache / f"simulated-torch{torch.__version__}-{_fingerprint(sources)}.so"
    if _is_whole(target):
        return target
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = target.with_suffix(".lock").open("w")
    except OSError as error:
        raise RuntimeError(
            f"devres.testing.simulate cannot write to its cache folder {cache} ({error}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process, which is compiling the simulated device")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems have no locks. Each rank then compiles for itself.
        if not _is_whole(target):
            _compile(sources, target)
    return target


def _is_whole(target: Path) -> bool:
    """Whether a library ends with its own checksum, as `_compile` left it.

    A full disk or a power cut can leave it short, and loading that would crash, not raise.
    """
    try:
        content = target.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest()


def _flags() -> list[str]:
    return ["-std=c++20", "-O1", "-shared", "-fPIC", _torch.CXX_ABI_FLAG]


def _fingerprint(sources: Path) -> str:
    # Nodes of different kinds can share a home folder, and source builds a version number.
    digest = hashlib.sha256(
        repr(
            (torch.version.git_version, platform.machine(), platform.libc_ver(), _flags())
        ).encode()
    )
    for path in sorted([*sources.glob("*.cpp"), *sources.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]):
            return chosen
        problem = f"CXX names {chosen[0]!r}, which was not found"
    else:
        for name in ("c++", "g++", "clang++"):
            if shutil.which(name):
                return [name]
        problem = "none of c++, g++ and clang++ is on PATH"
    raise RuntimeError(
        f"devres.testing.simulate needs a C++20 compiler once per torch version, but {problem}. "
        "Install one (such as `apt install g++`), or set CXX to its path."
    )


def _compile(sources: Path, target: Path) -> None:
    # Renamed when whole, so that nobody ever loads half a library.
    partial = target.with_suffix(f".{platform.node()}-{os.getpid()}.partial")
    command = [*_compiler(), *_flags(), str(sources / "backend.cpp"), "-o", str(partial)]
    # No run path is needed: torch's libraries are loaded before this one.
    # conda's torch keeps its headers and libraries in the environment, not in the package.
    root = _TORCH if (_TORCH / "include" / "ATen").is_dir() else Path(sys.prefix)
    command += ["-isystem", str(root / "include"), f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    _say(f"compiling the simulated device for torch {torch.__version__} (once; under a minute)")
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise RuntimeError(
                "devres.testing.simulate could not compile the simulated device. It needs a C++20 "
                "compiler; set CXX to choose one.\n"
                f"$ {shlex.join(command)}\n{result.stderr[-4000:]}"
            )
        content = partial.read_bytes()
        partial.write_bytes(content + hashlib.sha256(content).digest())  # which loaders ignore
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _say(message: str) -> None:
    print(f"devres: {message}", file=sys.stderr, flush=True)
