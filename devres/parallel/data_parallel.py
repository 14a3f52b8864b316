"""A drop-in `nn.DataParallel` whose replicas point at themselves."""

import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from devres.parallel import batches, torch_private
from devres.parallel.caller_state import CallerState
from devres.parallel.cycles import ReplicaCycles
from devres.parallel.inventory import Inventory
from devres.parallel.replicate import replicate_inventory, require_on_device
from devres.parallel.torch_private import ExceptionWrapper
from devres.parallel.workers import Worker, submit_together

M = TypeVar("M", bound=nn.Module)

_RUNTIME = "_devres_runtime"
_SETTINGS = frozenset({"module", "device_ids", "output_device", "dim", "src_device_obj", _RUNTIME})


class DataParallel(nn.DataParallel[M]):
    """`torch.nn.DataParallel`, with the same arguments and `state_dict` keys, and these changes:

    - Replicas are made by `devres.replicate`, from the module as it is at each call.
    - Attributes that the wrapper lacks are read from the module, and written to it if it has them.
    - Each device has one thread, which lasts as long as the wrapper.
    - Inference mode and autocast's dtype reach the replicas too.
    """

    _devres_runtime: "_Runtime"

    def __init__(
        self,
        module: M,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"DataParallel wraps a torch.nn.Module, not {type(module).__name__}.")
        if device_ids is not None and not device_ids and torch.accelerator.is_available():
            raise ValueError("device_ids is empty. Name at least one device, or pass None for all.")
        super().__init__(module, device_ids, output_device, dim)
        self._devres_runtime = _Runtime()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        if torch.compiler.is_compiling():  # threads and replication are nothing to trace
            return torch.compiler.disable(self._forward_on_devices)(inputs, kwargs)
        return self._forward_on_devices(inputs, kwargs)

    def _forward_on_devices(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.autograd.profiler.record_function("DataParallel.forward"):
            cycles = self._devres_runtime.cycles
            cycles.release()  # those that the last call's backward still needed
            shares, keywords = self.scatter(inputs, kwargs, self.device_ids)
            if not shares and not keywords:
                shares, keywords = ((),), ({},)
            if len(self.device_ids) == 1:
                require_on_device(Inventory(self.module), self.src_device_obj, "device_ids[0]")
                return self.module(*shares[0], **keywords[0])
            devices = self.device_ids[: len(shares)]
            outputs = self.parallel_apply(self.replicate(self.module, devices), shares, keywords)
            cycles.release()
            return self.gather(outputs, self.output_device)

    def scatter(
        self,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        device_ids: Sequence[int | torch.device],
    ) -> Any:
        # When a short batch does not reach every device, torch still gives each one the arguments
        # that are not tensors. When tensors disagree, it silently drops rows.
        sizes = {t.size(self.dim) for t in batches.tensors_in((inputs, kwargs)) if t.dim()}
        counts = {_chunk_count(size, len(device_ids)) for size in sizes}
        if len(counts) > 1:
            raise ValueError(
                f"The tensor arguments have sizes {sorted(sizes)} along dim {self.dim}, which do "
                "not split over the same number of devices. Every tensor argument is split: "
                "expand one that all devices need to the batch size, or make it a buffer."
            )
        if not inputs and not kwargs:
            return (), ()
        count = counts.pop() if counts else len(device_ids)
        shares = batches.scatter(inputs, device_ids, self.dim) if inputs else [()] * count
        keywords: list[Any] = [{} for _ in range(count)]
        if kwargs:
            keywords = batches.scatter(kwargs, device_ids, self.dim)
        return tuple(shares[:count]), tuple(keywords[:count])

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        return batches.gather(outputs, output_device, self.dim)

    def replicate(self, module: M, device_ids: Sequence[int | torch.device]) -> list[M]:
        detach = not torch.is_grad_enabled()
        cycles = self._devres_runtime.cycles
        return replicate_inventory(Inventory(module), device_ids, detach, "device_ids[0]", cycles)

    def parallel_apply(
        self, replicas: Sequence[M], inputs: Sequence[Any], kwargs: Any
    ) -> list[Any]:
        kind = self.src_device_obj.type
        indices = map(torch_private.device_index, self.device_ids[: len(replicas)])
        devices = [torch.device(kind, index) for index in indices]
        state = CallerState(devices)
        shares = zip(replicas, inputs, kwargs or [{}] * len(replicas), devices, strict=True)
        calls = [(state, index, *share) for index, share in enumerate(shares)]
        outputs = self._devres_runtime.run(devices, calls)
        del replicas, shares, calls  # a traceback would keep their device memory
        for output in outputs:
            if isinstance(output, ExceptionWrapper):
                _reraise(output)
        if torch.is_grad_enabled() and torch_private.compiled_backward_races():
            torch_private.separate_backward_contexts(batches.tensors_in(outputs))
        return outputs

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._may_forward(name):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._only_module_has(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._only_module_has(name):
            delattr(self.module, name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *filter(self._may_forward, dir(self.module))})

    def _may_forward(self, name: str) -> bool:
        # The module's `__deepcopy__`, say, would copy the module in place of the wrapper.
        is_special = name.startswith("__") and name.endswith("__")
        return not is_special and name not in _SETTINGS and _RUNTIME in vars(self)

    def _only_module_has(self, name: str) -> bool:
        return (
            self._may_forward(name)
            and not hasattr(type(self), name)
            and not any(name in own for own in (vars(self), *torch_private.registered(self)))
            and hasattr(self.module, name)
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state[_RUNTIME]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._devres_runtime = _Runtime()


class _Runtime:
    """What a wrapper owns besides its settings. It is neither saved nor copied."""

    def __init__(self) -> None:
        self.cycles = ReplicaCycles()
        self._workers: dict[tuple[torch.device, int], Worker] = {}

    def run(self, devices: list[torch.device], calls: list[tuple[Any, ...]]) -> list[Any]:
        """Ctrl-C ends the wait but not the calls: replicas that exchange data must all run."""
        # Not the jobs' results, which a worker still holds for a moment after it has reported.
        outputs: list[Any] = [None] * len(calls)
        calls = [(outputs, *call) for call in calls]
        if any(map(Worker.is_current, list(self._workers.values()))):
            for call in calls:  # a replica has called its own wrapper
                _call_replica(*call)
        else:
            for job in submit_together(self._workers_for(devices), _call_replica, calls):
                job.result()
        return outputs

    def _workers_for(self, devices: list[torch.device]) -> Iterator[Worker]:
        repeats: Counter[torch.device] = Counter()
        for device in devices:
            key = (device, repeats[device])
            repeats[device] += 1
            yield self._workers.get(key) or self._workers.setdefault(
                key, Worker(f"devres.DataParallel {device}")
            )


def _call_replica(
    outputs: list[Any],
    state: CallerState,
    index: int,
    replica: nn.Module,
    inputs: Any,
    kwargs: dict[str, Any],
    device: torch.device,
) -> None:
    try:
        inputs = inputs if isinstance(inputs, list | tuple) else (inputs,)
        with state.applied(device):
            outputs[index] = state.context.copy().run(replica, *inputs, **kwargs)
    except Exception:
        where = f"in replica {index} on device {device.index} ({device})"
        outputs[index] = ExceptionWrapper(where=where)


def _reraise(failure: ExceptionWrapper) -> None:
    try:
        failure.reraise()
    except Exception as error:
        # torch's frame holds the error, which holds that frame and, through ours, the wrapper.
        traceback.clear_frames(error.__traceback__)
        raise


def _chunk_count(size: int, devices: int) -> int:
    """How many pieces `Tensor.chunk` makes."""
    return len(range(0, size, -(-size // devices))) if size else devices
