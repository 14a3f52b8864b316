"""The kernels' sources and the driver's declarations, against NVIDIA's compiler and headers."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import cuda_double
from tests.cuda_double import write_ptx
from tests.support import ROOT

KERNELS = ROOT / "csrc" / "cuda"


@pytest.fixture(scope="module")
def nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc on the PATH")


@pytest.fixture(scope="module")
def compiler():
    return shutil.which("g++") or pytest.skip("needs g++")


def run(*command):
    result = subprocess.run(
        ["env", "-u", "LD_PRELOAD", "ASAN_OPTIONS=detect_leaks=0", *map(str, command)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_nvcc_compiles_every_kernel_without_a_warning(nvcc, tmp_path):
    sources = [path.read_text() for path in KERNELS.glob("*.cu")]
    sources.append(runpy.run_path(str(ROOT / "examples" / "raw_kernel.py"))["SOURCE"])
    (tmp_path / "all.cu").write_text("\n".join(sources))
    built = tmp_path / "all.cubin"
    flags = ["-cubin", "-arch=sm_80", "-Werror=all-warnings"]
    run(nvcc, *flags, tmp_path / "all.cu", "-o", built)
    assert b"flag_difference" in built.read_bytes() and b"blur_axis" in built.read_bytes()


def test_the_shipped_ptx_is_what_the_source_compiles_to(double):
    assert write_ptx.PTX.read_text() == write_ptx.compile_to_ptx(), write_ptx.__doc__


def test_the_shipped_ptx_assembles_for_every_gpu_that_nvcc_knows(nvcc, tmp_path):
    architectures = run(nvcc, "--list-gpu-code").split()
    assert "sm_80" in architectures
    for architecture in architectures:
        built = tmp_path / f"{architecture}.cubin"
        run(nvcc, "-cubin", f"-arch={architecture}", write_ptx.PTX, "-o", built)
        assert b"flag_difference" in built.read_bytes()


def test_the_shipped_ptx_takes_the_arguments_that_the_extension_passes():
    entry = re.search(r"\.entry flag_difference\((.*?)\)", write_ptx.PTX.read_text(), re.S)
    assert re.findall(r"\.param \.(\w+)", entry[1]) == ["u64"] * 4


def test_the_compare_kernel_is_right_for_odd_lengths_and_alignments(double, compiler, tmp_path):
    flags = ["-std=c++17", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    includes = [f"-I{KERNELS}", f"-I{cuda_double.HOST_KERNEL_HEADER.parent}"]
    source = Path(__file__).with_name("compare_on_host.cpp")
    run(compiler, *flags, *includes, source, "-o", tmp_path / "compare")
    assert int(run(tmp_path / "compare").split()[0]) > 400_000


def test_the_extensions_declarations_match_cuda_h(nvcc, tmp_path):
    (tmp_path / "check.cpp").write_text("""
        #include <cuda.h>
        #include <string_view>
        #include <type_traits>
        #include "libcuda.h"
        using namespace devres::cuda;

        // cuda.h expands a name to the symbol of its current version, and hides older ones.
        #define QUOTE(symbol) #symbol
        #define CHECK(field, symbol, parameters)                                        \\
          static_assert(std::is_same_v<decltype(Driver::field), decltype(&symbol)>);    \\
          static_assert(std::string_view(#symbol) == QUOTE(symbol));
        DEVRES_DRIVER_CALLS(CHECK)

        static_assert(sizeof(Result) == sizeof(int) && sizeof(CaptureMode) == sizeof(int) &&
                      sizeof(CaptureStatus) == sizeof(int));
        static_assert(kSuccess == CUDA_SUCCESS && kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
        static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
        static_assert(kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    """)
    run(
        nvcc, "-std=c++17", f"-I{KERNELS}", "-c", tmp_path / "check.cpp", "-o", tmp_path / "check.o"
    )
