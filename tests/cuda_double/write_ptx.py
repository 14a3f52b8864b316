"""Compiles csrc/cuda/compare.cu to the PTX that ships. After editing the kernel, run

    tests/cuda_double/run -m tests.cuda_double.write_ptx

A driver reads PTX only from compilers no newer than itself, so this uses CUDA 12.0, the oldest
release whose driver runs a supported torch, and that release's oldest architecture.
"""

import ctypes
from pathlib import Path

from tests.cuda_double import binding

SOURCE = Path(__file__).parents[2] / "csrc" / "cuda" / "compare.cu"
PTX = SOURCE.with_suffix(".ptx")


def compile_to_ptx():
    folder = binding.build_folder() / "nvrtc12" / "nvidia" / "cuda_nvrtc" / "lib"
    ctypes.CDLL(folder / "libnvrtc-builtins.so.12.0")
    nvrtc = ctypes.CDLL(folder / "libnvrtc.so.12")
    program = ctypes.c_void_p()

    def read(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    source, name = SOURCE.read_bytes(), SOURCE.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 0, None, None)
    options = (b"--gpu-architecture=compute_50", b"--std=c++17")
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        raise RuntimeError(read("ProgramLog"))
    return read("PTX").rstrip() + "\n"


if __name__ == "__main__":
    PTX.write_text(compile_to_ptx())
