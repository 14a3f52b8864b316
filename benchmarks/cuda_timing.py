"""What the cuda_*.py benchmarks share. Not a benchmark itself."""

import importlib
import sys
import time

import torch


def require_gpu():
    """Name the hardware, or leave. Returns whether it is the stand-in."""
    if not torch.cuda.is_available():
        print("skipped: no CUDA device")
        sys.exit(0)
    name = torch.cuda.get_device_name()
    print(f"{torch.cuda.device_count()} x {name}, torch {torch.__version__}")
    if on_stand_in := name == "CUDA stand-in":
        print("No GPU is involved: these times say nothing about one.")
    return on_stand_in


def optional(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"skipped: {name} ({str(error).strip().splitlines()[0]})")
        return None


def finish():
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)


def best_seconds(contenders, calls, rounds):
    """Wall time per call of each, queued work included: the least of interleaved rounds."""
    best = dict.fromkeys(contenders, float("inf"))
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            finish()
            started = time.perf_counter()
            for _ in range(calls):
                function()
            finish()
            best[name] = min(best[name], (time.perf_counter() - started) / calls)
    return best


def allocations_per_call(function, calls=10):
    """How often torch's allocator is asked for memory on the current device."""
    function()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for _ in range(calls):
        function()
    return (torch.cuda.memory_stats()["allocation.all.allocated"] - before) / calls


def figure(label, value, most=None):
    """Print a result in the form that `make test-gpu` collects for its table."""
    aim = "" if most is None else f" (at most {most:g}: {'met' if value <= most else 'MISSED'})"
    print(f"Figure: {label} = {value:.3g}{aim}")
