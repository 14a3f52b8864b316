"""Builds the extensions against CPython's limited API: one wheel for every Python and torch."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

if sys.platform == "win32":
    sys.exit("devres does not run on Windows itself: install it in WSL 2, where CUDA works too.")

# Sources that are compiled on the user's machine, against their torch or for their GPU.
RUN_TIME_SOURCES = {
    "csrc/simulated": ("devres/testing/simulation/src", ("*.cpp", "*.h")),
    "csrc/cuda": ("devres/core/cuda_src", ("*.cu", "*.h", "*.ptx")),
}

# csrc/capi.h gives the reason for -fno-exceptions.
FLAGS = ["-std=c++17", "-fno-exceptions", "-fvisibility=hidden", "-Wall", "-Wextra"]
if sys.platform == "linux":
    FLAGS.append("-fno-plt")  # a hit is mostly calls into CPython


def files(*patterns: str, under: str = ".") -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path(under).glob(pattern))


class BuildWithRunTimeSources(build_py):
    def run(self) -> None:
        super().run()
        for source, (package_folder, patterns) in RUN_TIME_SOURCES.items():
            target = Path(self.build_lib, package_folder)
            target.mkdir(parents=True, exist_ok=True)
            for path in files(*patterns, under=source):
                self.copy_file(path, str(target))


def extension(name: str, folders: list[str], flags: list[str]) -> Extension:
    return Extension(
        name,
        sources=files(*(f"{folder}/*.cpp" for folder in folders)),
        depends=files("csrc/capi.h", *(f"{folder}/*.h" for folder in folders)),
        language="c++",
        py_limited_api=True,
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=FLAGS + flags,
    )


setup(
    ext_modules=[
        extension("devres._native", ["csrc", "csrc/cuda"], []),
        # Many Pythons build extensions with -O2, at which GCC leaves these loops unvectorised.
        extension("devres.nufft._convolution", ["csrc/convolution"], ["-O3"]),
    ],
    cmdclass={"build_py": BuildWithRunTimeSources},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
