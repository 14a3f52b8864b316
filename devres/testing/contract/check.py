"""`check_resource`: puts a user's resource through all that devres will do to it."""

import contextlib
import logging
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devres.core.resource import DeviceResource
from devres.testing.contract.promises import REPEATABLE, REUSABLE, Promise, promises_of
from devres.testing.contract.trial import Broken, NoTensors, Trial

_WORKS = Promise(
    Trial.record_expected,
    "A plan can be built and used on the device that was asked for",
    "Check that build puts everything on its `device`, and that run uses that device too.",
)


def check_resource(
    resource: DeviceResource, run: Callable[[Any, torch.device], Any], *args: Any
) -> None:
    """Raise an AssertionError that lists the promises which `resource` breaks, if there are any.

    `run(plan, device)` does some work with a plan and returns tensors; `args` go to `use`. Let it
    make its inputs with `torch.randn` and the like: they are seeded so that they repeat, yet differ
    between threads, which shows more races than constant inputs can.

    The check uses every device of torch's accelerator, so call `simulate(2)` first on a machine
    without two GPUs. It releases the resource's plans and changes nothing else.
    """
    if not isinstance(resource, DeviceResource):
        raise TypeError(
            f"check_resource needs a DeviceResource instance, not {resource!r:.80}. "
            "Of a module that holds resources, check each in turn."
        )
    if not callable(run):
        raise TypeError(f"check_resource needs a function run(plan, device), not {run!r:.80}.")

    trial = Trial(resource, run, args, _devices())
    indices = [device.index for device in trial.devices if device.type != "cpu"]
    with (
        torch.random.fork_rng(indices, device_type=trial.device.type),
        _failures_of_destroy() as failures,
    ):
        # Without results that repeat, no later comparison would mean anything.
        errors = _try(trial, [_WORKS]) or _try(trial, [REPEATABLE]) or _try(trial, [REUSABLE])
        errors = errors or _try(trial, promises_of(resource))

    findings = [_describe(promise, error) for promise, error in errors]
    if failures:
        findings.append(f"A plan can be destroyed: destroy raised {failures[0]!r}.")
    if findings:
        causes = [error.__cause__ if isinstance(error, Broken) else error for _, error in errors]
        count = "1 promise" if len(findings) == 1 else f"{len(findings)} promises"
        listed = "\n".join("- " + textwrap.indent(finding, "  ").lstrip() for finding in findings)
        raise AssertionError(f"{type(resource).__name__} breaks {count}:\n{listed}") from next(
            filter(None, [*causes, *failures]), None
        )


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        devices = [torch.device("cpu")]
    else:
        devices = [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    if len(devices) == 1:
        warnings.warn(
            f"check_resource has only {devices[0]}, so it cannot notice a plan on the wrong "
            "device. Call devres.testing.simulate(2) first.",
            stacklevel=3,
        )
    return devices


def _try(trial: Trial, promises: list[Promise]) -> list[tuple[Promise, Exception]]:
    errors = []
    for promise in promises:
        try:
            promise.check(trial)
        except NoTensors as error:
            raise TypeError(*error.args) from None
        except Exception as error:
            errors.append((promise, error))
        finally:
            trial.resource.clear()
    return errors


def _describe(promise: Promise, error: Exception) -> str:
    seen = str(error) if isinstance(error, Broken) else f"the check raised {error!r}"
    return f"{promise.words}: {seen}.\n{promise.repair}"


@contextlib.contextmanager
def _failures_of_destroy() -> Iterator[list[BaseException]]:
    """devres logs these instead of raising them."""
    failures: list[BaseException] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1] and "destroy" in str(record.msg):
                failures.append(record.exc_info[1])

    logger, collector = logging.getLogger("devres"), Collector(logging.ERROR)
    logger.addHandler(collector)
    try:
        yield failures
    finally:
        logger.removeHandler(collector)
