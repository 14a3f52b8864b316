"""Fits the stand-in's Python parts as their hosts are imported, so programs run unchanged."""

import importlib.machinery
import importlib.util
import os
import sys

_CUPY_RUNTIME = "cupy_backends.cuda.api.runtime"


def _execute_torch(execute, module):
    execute(module)
    from tests.cuda_double import cpu_kernels

    cpu_kernels.install()


def _execute_cufinufft_bindings(execute, module):
    from numpy import ctypeslib

    from tests.cuda_double import libcufinufft

    load_library = ctypeslib.load_library
    ctypeslib.load_library = lambda name, path: libcufinufft.library()
    try:
        execute(module)
    finally:
        ctypeslib.load_library = load_library


_WRAPPERS = {"torch": _execute_torch, "cufinufft._cufinufft": _execute_cufinufft_bindings}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == _CUPY_RUNTIME:
            rebuilt = os.path.join(os.environ["CUDA_DOUBLE_BUILD"], "cupy_runtime.so")
            return importlib.util.spec_from_file_location(name, rebuilt)
        if name not in _WRAPPERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _WRAPPERS[name](execute, module)
        return spec


if "CUDA_DOUBLE_BUILD" in os.environ:
    sys.meta_path.insert(0, _Finder)
