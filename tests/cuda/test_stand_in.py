"""The stand-in catches each mistake that the other tests count on it to catch."""

import contextlib
import ctypes
import os
import textwrap

import pytest
import torch

from tests.cuda.helpers import capture, on_new_thread, side_stream
from tests.cuda_double import binding
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("double")

MISTAKES = {}


def mistake(report):
    return lambda function: MISTAKES.setdefault(function.__name__, (function, report))[0]


def nufft_plan(points_on="cuda:1", **options):
    import cufinufft

    plan = cufinufft.Plan(2, 8, gpu_device_id=1, **options)
    plan.setpts(torch.zeros(5).to(points_on))
    return plan


def modes(device="cuda:1"):
    return torch.ones(8, dtype=torch.complex64, device=device)


def fft_plan():
    import cupy

    return cupy.cuda.cufft.Plan1d(8, cupy.cuda.cufft.CUFFT_C2C, 1)


@mistake("wrong device: cufinufft_setpts on cuda:1 was given a pointer into cuda:0")
def points_on_another_device():
    nufft_plan(points_on="cuda:0")


@mistake("wrong device: cufinufft_makeplan on cuda:1 was given a stream of cuda:0")
def stream_of_another_device():
    nufft_plan(gpu_stream=torch.cuda.Stream(0).cuda_stream)


@mistake("wrong device: cufftExecC2C")
def fft_with_another_device_current():
    import cupy

    with torch.cuda.device(1):
        plan, x = fft_plan(), modes()
    try:
        cupy.cuda.cufft.execC2C(plan.handle, x.data_ptr(), x.data_ptr(), 1)
    finally:
        with torch.cuda.device(1):
            del plan


@mistake("no context: cufftExecC2C")
def fft_on_a_thread_without_a_context():
    import cupy

    x, plan = modes("cuda:0"), fft_plan()
    on_new_thread(lambda: cupy.cuda.cufft.execC2C(plan.handle, x.data_ptr(), x.data_ptr(), 1))


@mistake("dead stream: cufinufft_makeplan")
def planning_on_a_destroyed_stream():
    import cupy

    with torch.cuda.device(1):
        handle = cupy.cuda.runtime.streamCreate()
        cupy.cuda.runtime.streamDestroy(handle)
    nufft_plan(gpu_stream=handle)


@mistake("double destroy: cufinufft_destroy")
def destroying_a_nufft_plan_twice():
    plan = nufft_plan()
    plan._destroy_plan(plan._plan)
    handle, plan._plan = plan._plan, None
    plan._destroy_plan(handle)


@mistake("double destroy: cufftDestroy")
def destroying_an_fft_plan_twice():
    handle = ctypes.c_int()
    binding.library().cufftCreate(ctypes.byref(handle))
    for _ in range(2):
        binding.library().cufftDestroy(handle)


@mistake("dead plan: cufftSetStream")
def using_a_destroyed_fft_plan():
    handle = ctypes.c_int()
    binding.library().cufftCreate(ctypes.byref(handle))
    binding.library().cufftDestroy(handle)
    binding.library().cufftSetStream(handle, None)


@mistake("dead event: cudaEventSynchronize")
def waiting_for_a_destroyed_event():
    from cupy.cuda import runtime

    event = runtime.eventCreate()
    runtime.eventDestroy(event)
    try:
        runtime.eventSynchronize(event)
    finally:
        binding.library().cudaGetLastError()


@mistake("still in use: cufinufft_destroy does not wait for cufinufft_execute")
def destroying_with_work_queued():
    nufft_plan().execute(modes())


@mistake("stale points")
def editing_points_under_a_plan():
    plan = nufft_plan()
    plan._references[0].add_(1)
    plan.execute(modes()).cpu()


@mistake("forbidden during capture")
def reading_back_during_capture():
    x = torch.ones(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        binding.library().cudaStreamBeginCapture(stream, 0)
        try:
            x.item()
        finally:
            binding.library().cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
            binding.library().cudaGetLastError()


@mistake("unexpected launch: cupy_add")
def launching_a_kernel_that_cannot_run():
    import cupy

    x = cupy.from_dlpack(torch.ones(3, device="cuda"))
    x + x


@mistake("unexpected launch: a kernel through the runtime")
def launching_one_of_torchs_own_kernels():
    try:
        torch.cuda._sleep(1)
    finally:
        binding.library().cudaGetLastError()


@mistake("race: aten.add.Tensor does not wait for aten.fill_")
def reading_on_another_stream_without_waiting():
    x = torch.ones(3, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x + 1


@mistake("race: cufinufft_execute does not wait for aten.fill_")
def planning_without_torchs_stream():
    plan = nufft_plan()
    with torch.cuda.stream(torch.cuda.Stream(1)):
        plan.execute(modes())
    torch.cuda.synchronize(1)


@mistake("race: aten.fill_.Scalar does not wait for aten.add.Tensor")
def reusing_memory_that_another_stream_still_reads():
    torch.cuda.empty_cache()
    x = torch.ones(2**18 + 1, device="cuda")
    with torch.cuda.stream(side_stream("cuda")):
        x + 1
    del x
    torch.ones(2**18 + 1, device="cuda")


@mistake("wrong device: cufinufft_execute on cuda:1 was given a pointer into the host or freed")
def replaying_a_destroyed_plan():
    x, stream = modes(), torch.cuda.Stream(1)
    plan = nufft_plan(gpu_stream=stream.cuda_stream)
    with capture(stream) as graph:
        plan.execute(x)
    del plan
    try:
        graph.replay()
    finally:
        binding.library().cudaGetLastError()


# cufinufft's own class complains in `__del__` when it has failed to plan.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported(double, name):
    function, report = MISTAKES[name]
    with contextlib.suppress(RuntimeError):
        function()
    violations = double.take_violations()
    assert any(line.startswith(report) for line in violations), violations


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_call_in_a_forked_child_is_reported(double):
    if (child := os.fork()) == 0:
        binding.library().cudaSetDevice(0)
        os._exit(double.take_violations() != ["call in a forked child: cudaSetDevice"])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("wait", ["stream", "event", "host"])
def test_each_proper_way_to_wait_is_accepted(double, wait):
    x, stream = torch.ones(3, device="cuda"), torch.cuda.Stream()
    if wait == "stream":
        stream.wait_stream(torch.cuda.current_stream())
    elif wait == "event":
        torch.cuda.current_stream().record_event().synchronize()
    else:
        torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert (x + 1).tolist() == [2, 2, 2]
    assert double.take_violations() == []


def test_captured_work_runs_on_replay_and_not_before():
    count = torch.zeros(1, device="cuda")
    with capture(side_stream("cuda")) as graph:
        doubled = 2 * count.add_(1)
    assert count.item() == 0
    for _ in range(3):
        graph.replay()
    assert (count.item(), doubled.item()) == (3, 6)


def test_its_cufinufft_reads_the_options_where_the_package_writes_them(cufinufft):
    from tests.cuda_double.libcufinufft import Options

    real = cufinufft._cufinufft.NufftOpts
    assert ctypes.sizeof(Options) == ctypes.sizeof(real)
    for name, _ in Options._fields_:
        assert name == "tuning" or getattr(Options, name).offset == getattr(real, name).offset


def test_a_swallowed_mistake_fails_its_test_and_an_unclaimed_one_the_process(tmp_path):
    names = [
        "points_on_another_device",
        "planning_on_a_destroyed_stream",
        "destroying_a_nufft_plan_twice",
        "reading_back_during_capture",
        "launching_one_of_torchs_own_kernels",
    ]
    source = f"""
        import contextlib, pytest
        from tests.cuda import test_stand_in
        from tests.cuda.conftest import strict

        @pytest.mark.parametrize("name", {names})
        def test_mistake(name):
            with contextlib.suppress(RuntimeError):
                getattr(test_stand_in, name)()

        def test_innocent():
            pass
    """
    (tmp_path / "test_mistakes.py").write_text(textwrap.dedent(source))
    program = """
        import pytest
        pytest.main(["-q", "-rE", "-p", "no:cacheprovider", "test_mistakes.py"])
        from tests.cuda import test_stand_in
        test_stand_in.reading_on_another_stream_without_waiting()
    """
    result = run_python(program, cwd=tmp_path, check=False)
    for name in names:
        assert f"ERROR test_mistakes.py::test_mistake[{name}]" in result.stdout
    assert f"{len(names)} errors" in result.stdout
    assert result.returncode == 70
