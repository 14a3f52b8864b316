"""What needs a fresh process: initialisation, contexts, forks, loading and whole programs."""

import importlib.util
import re

from tests import cuda_double
from tests.support import ROOT, run_python

# The real libraries, which load without a driver.
OFF_THE_STAND_IN = {"LD_PRELOAD": None, "CUDA_DOUBLE_BUILD": None}


def test_cuda_stays_uninitialised_until_used_and_then_only_one_device_is_touched(
    double, cufinufft, cupy
):
    run_python("""
        import copy, pickle, sys, torch, devres
        from devres.nufft.backends import cufinufft as backend
        from tests import cuda_double
        from tests.cuda.helpers import on_new_thread
        from tests.nufft.reference import *

        points, x = random_points(2, 200), random_data(3, 9, 12)
        op, fft = devres.nufft.Nufft(points, (9, 12)), devres.cuda.FFT((9, 12))
        model = torch.nn.ModuleList([op, fft, devres.cuda.Buffer(), devres.resource(print)])
        pickle.dumps(copy.deepcopy(model).double()), repr(model), str(devres.registry)
        assert not {"cupy", "cufinufft"} & sys.modules.keys()
        op(x), fft(x), devres.registry.clear()
        assert not cuda_double.initialised() and not torch.cuda.is_initialized()

        model.to("cuda:1")
        on_device = x.to("cuda:1")
        for run in (lambda function: function()), on_new_thread:
            y = run(lambda: op(on_device))
            assert y.device.index == 1 and error(y, direct_forward(points, x, (9, 12))) < 2e-4
            assert error(run(lambda: fft(on_device)), torch.fft.fft2(x)) < 1e-6
            run(lambda: op.normal(on_device))
        with torch.cuda.device(1):  # and with no torch operation first, which would set the device
            plan = backend.Plan(backend.Spec(2, (9, 12), -1, 1e-4, x.dtype, batch=3), op.points)
        on_new_thread(lambda: plan.execute(on_device, y))
        on_new_thread(plan.close)
        assert {plan.device for plan in cuda_double.live_cufinufft_plans()} == {1}
        run(devres.registry.clear)
        assert cuda_double.live_cufinufft_plans() == []
        assert cuda_double.touched(1) and not cuda_double.touched(0)
    """)


def test_a_forked_child_leaves_cuda_alone_and_exit_destroys_after_the_work(cupy):
    result = run_python("""
        import gc, os, sys, torch, devres
        from devres import _native
        from tests.cuda.helpers import Doubled, stall
        from tests.nufft.reference import *

        class Announced(Doubled):
            def destroy(self, plan):
                print("destroyed", os.getpid() == parent, plan.is_idle(), flush=True)

        parent, points, x = os.getpid(), random_points(2, 200), random_data(9, 12).cuda()
        op, fft, own = devres.nufft.Nufft(points, (9, 12)).cuda(), devres.cuda.FFT(12), Announced()
        op(x), fft(x), own(x, x)
        pointer = x.data_ptr()
        if (child := os.fork()) == 0:
            assert _native.cuda_compare(0, 0, pointer, pointer, 8) is None
            devres.registry.clear()
            del op, fft, own
            gc.collect()
            from tests import cuda_double
            os._exit(bool(cuda_double.ACTIVE and cuda_double.take_violations()))
        assert os.waitpid(child, 0)[1] == 0
        assert error(op(x), direct_forward(points, x, (9, 12))) < 2e-4
        with own.use(x, x) as plan:
            stall(x.device)
            plan.apply(x)
    """)
    assert result.stdout == "destroyed True True\n"


def test_without_the_libraries_the_numbers_stay_right_and_only_fft_warns():
    run_python("""
        import sys, warnings
        for name in "cufinufft", "finufft", "ducc0", "cupy":
            sys.modules[name] = None
        import pytest, torch, devres
        from tests.nufft.reference import *

        points, x = random_points(2, 200), random_data(9, 12).cuda()
        op, fft = devres.nufft.Nufft(points, (9, 12)).cuda(), devres.cuda.FFT((9, 12))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                y, spectrum = op(x), fft(x)
        assert y.is_cuda and error(y, direct_forward(points, x, (9, 12))) < 2e-4
        assert spectrum.is_cuda and error(spectrum, torch.fft.fft2(x.cpu())) < 1e-6
        (warning,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
        assert f'pip install "cupy-cuda{torch.version.cuda[:2]}x' in warning
        with pytest.raises(ImportError, match="pip install"), fft.use(x, x.dtype, 1):
            pass
    """)


def test_the_real_cufinufft_loads_beside_cuda_13_and_a_missing_library_is_named(double):
    run_python(
        """
        import ctypes, glob, pytest
        from unittest import mock

        # Some versions of torch happen to load any CUDA 12 wheels that they find.
        with mock.patch.object(glob, "glob", return_value=[]):
            import torch
        from devres.cuda import libraries
        from devres.nufft.backends import cufinufft as backend

        try:
            ctypes.CDLL("libcufft.so.11"), ctypes.CDLL("libcudart.so.12")
        except OSError:  # no CUDA 12 toolkit on this machine
            with (
                mock.patch.object(backend, "_CUDA12_LIBRARIES", {}),
                pytest.raises(ImportError, match=r"libcu(dart.so.12|fft.so.11): cannot open"),
            ):
                backend._import_bindings()

        bindings, version = backend.Plan.library.load(), ctypes.c_int()
        options = bindings.NufftOpts()
        bindings._default_opts(options)
        assert options.gpu_maxsubprobsize == 1024
        bindings.lib.cufftGetVersion(ctypes.byref(version))
        assert (version.value // 1000, libraries.cufft().getVersion() // 1000) == (11, 12)
        assert hasattr(bindings.lib, "cudaGetLastError")
        """,
        env=OFF_THE_STAND_IN,
    )


def test_the_report_lists_each_gpu_and_the_libraries(cupy, devices):
    report = run_python("import runpy; runpy.run_module('devres', run_name='__main__')").stdout
    backend = "cufinufft" if importlib.util.find_spec("cufinufft") else "torch"
    checked = rf'The compare kernel passed its self-check.\n +NUFFTs use backend="{backend}"'
    assert all(re.search(rf"  {device} .*\n +{checked}", report) for device in devices)
    assert re.search(r"cupy +[\d.]+ loads", report)
    assert bool(re.search(r"cufinufft +[\d.]+ loads", report)) == (backend == "cufinufft")


def test_the_demo_reconstructs_on_every_gpu(backend, tmp_path, devices):
    """With "torch", it does so where there is no NUFFT library at all."""
    program = f"""
        import sys
        if {backend == "torch"}:
            sys.modules.update(cufinufft=None, finufft=None, ducc0=None, pyfftw=None)
        sys.path.insert(0, {str(ROOT / "examples")!r})
        import demo
        from devres.nufft.backends import BACKENDS

        Plan, used = BACKENDS[{backend!r}], set()
        compute = Plan.compute
        Plan.compute = lambda *args: used.add(str(args[1].device)) or compute(*args)
        demo.main(["--size", "48", "--frames", "{len(devices)}", "--out", "demo.png"])
        print("Transformed on", *sorted(used))
    """
    result = run_python(program, cwd=tmp_path)
    assert "Devices: cuda:0" in result.stdout and (tmp_path / "demo.png").exists()
    assert f"Transformed on {' '.join(map(str, devices))}\n" in result.stdout
    errors = re.search(r"truth: ([\d.]+)% \(adjoint alone.*?([\d.]+)%", result.stdout)
    assert float(errors[1]) < float(errors[2]) / 2


def test_the_benchmarks_run(double):
    """`make test-gpu` runs them in full. The rivals destroy their plans without waiting."""
    result = run_python(f"""
        import gc, runpy, sys
        from tests import cuda_double
        sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        sys.argv[1:] = ["--quick"]
        for name in "cuda_lookup", "cuda_nufft", "cuda_fft":
            runpy.run_module(name, run_name="__main__")
        import cupy, torch
        for index in 0, 1:
            with torch.cuda.device(index):
                cupy.fft.config.get_plan_cache().clear()
        gc.collect()
        for violation in cuda_double.take_violations():
            assert "destroy" in violation.lower(), violation
    """)
    assert "skipped" not in result.stdout
    for row in "compare kernel /", "pytorch-finufft", "/ torchkbnufft", "DataParallel on 2":
        assert row in result.stdout


def test_the_manual_runs(cupy, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "cuda.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    source, name = re.search(r'source = r"""(.*?void (\w+).*?)"""', page, re.S).groups()
    assert len(blocks) >= 5
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    with cuda_double.kernel(source, name):
        for block in blocks:
            exec(compile(block, "docs/cuda.md", "exec"), namespace)
