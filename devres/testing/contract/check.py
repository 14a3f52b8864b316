"""`check_resource`: puts a user's resource through all that devres will do to it."""

import contextlib
import functools
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devres.core import devices, standing_in, state_tensors
from devres.core.resource import DeviceResource
from devres.operator import LinearOperator
from devres.testing.contract import operators, promises
from devres.testing.contract.trial import Broken, Misuse, Promise, Trial

Violation = tuple[str, BaseException | None]  # what to tell the user, and the error behind it


def check_resource(
    resource: DeviceResource,
    run: Callable[[Any, torch.device], Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Raise an AssertionError that lists the promises which `resource` breaks, if there are any.

    `run(plan, device)` does some work with a plan and returns tensors; further arguments go to
    `use`. Let it make its inputs with `torch.randn` and the like: they are seeded so that they
    repeat, yet differ between threads, which shows more races than constant inputs can.

    A `LinearOperator` needs no `run`, and keywords go to its calls. It is also checked for
    linearity, its adjoint and its `derivative`.

    The check uses every device of torch's accelerator, so call `simulate(2)` first on a machine
    without two GPUs. It releases the resource's plans and changes nothing else.
    """
    if not isinstance(resource, DeviceResource):
        raise TypeError(
            f"check_resource needs a DeviceResource instance, not {resource!r:.80}. "
            "Of a module that holds resources, check each in turn."
        )
    is_operator = isinstance(resource, LinearOperator)
    if not (callable(run) or (is_operator and run is None and not args)):
        raise TypeError(
            f"check_resource needs a function run(plan, device), not {run!r:.80}. "
            "Only a LinearOperator can do without."
        )

    def violations_on(places: list[torch.device]) -> list[Violation]:
        found = []
        if run is not None:
            found = _violations(Trial(resource, run, args, kwargs, places), promises.BASIC)
        if isinstance(resource, LinearOperator) and not found:
            trial = operators.OperatorTrial.start(resource, kwargs, places)
            found = _violations(trial, promises.BASIC + operators.PROMISES)
        return found

    places = _devices(resource)
    indices = [device.index for device in places if device.type != "cpu"]
    with (
        torch.random.fork_rng(indices, device_type=places[0].type),
        _failures_of_destroy(resource) as failures,
    ):
        violations = violations_on(places)
        # On a simulated device, a host library's result is copied, which hides some faults. With
        # real GPUs the CPU is left alone: a CUDA library may crash on host memory.
        if not violations and places[0].type == "sim" and _builds_on_cpu(resource, args, kwargs):
            violations = [
                (f"On the CPU: {text}", why) for text, why in violations_on([devices.HOST])
            ]

    if failures:
        violations.append(
            (f"A plan can be destroyed: destroy raised {failures[0]!r}.", failures[0])
        )
    if violations:
        texts, causes = zip(*violations, strict=True)
        count = "1 promise" if len(texts) == 1 else f"{len(texts)} promises"
        listed = "\n".join("- " + textwrap.indent(text, "  ").lstrip() for text in texts)
        cause = next(filter(None, causes), None)
        raise AssertionError(f"{type(resource).__name__} breaks {count}:\n{listed}") from cause


def _devices(resource: DeviceResource) -> list[torch.device]:
    found = devices.accelerators() or [devices.HOST]
    cure = "Call devres.testing.simulate(2) first."
    is_sparse = any(each.layout != torch.strided for each in state_tensors(resource).values())
    if is_sparse and found[0].type == "sim":
        found, cure = [devices.HOST], "Simulated devices cannot hold its sparse tensors."
    if len(found) == 1:
        warnings.warn(
            f"check_resource has only {found[0]}, so it cannot notice a plan on the wrong "
            f"device. {cure}",
            stacklevel=3,
        )
    return found


def _builds_on_cpu(
    resource: DeviceResource, args: tuple[object, ...], kwargs: dict[str, Any]
) -> bool:
    """A resource that is meant for accelerators alone may refuse."""
    try:
        if isinstance(resource, LinearOperator) and not args:
            resource, kwargs = standing_in(resource, kwargs), {}
        with resource.use(devices.HOST, *args, **kwargs):
            return True
    except Exception as error:
        warnings.warn(
            f"check_resource left out the CPU, where build raised {error!r}.", stacklevel=3
        )
        return False
    finally:
        resource.clear()


def _violations(trial: Trial, basic: list[Promise]) -> list[Violation]:
    """The first basic promise that is broken, since each rests on those before; else any others."""
    for each in basic:
        if violation := _try(trial, each):
            return [violation]
    return [violation for each in promises.FURTHER if (violation := _try(trial, each))]


def _try(trial: Trial, promise: Promise) -> Violation | None:
    torch.manual_seed(0)
    try:
        promise.check(trial)
    except Misuse as error:
        raise TypeError(*error.args) from None
    except Broken as error:
        return f"{promise.words}: {error}.\n{error.repair or promise.repair}", error.__cause__
    except Exception as error:
        return f"{promise.words}: the check raised {error!r}.\n{promise.repair}", error
    finally:
        trial.resource.clear()
    return None


@contextlib.contextmanager
def _failures_of_destroy(resource: DeviceResource) -> Iterator[list[Exception]]:
    """Collect what `destroy` raises, which devres never passes on to a caller.

    It runs on frozen views and on copies, which have only their class in common with the resource.
    So for the time of the check, the resource and those within it belong to subclasses that watch.
    """
    failures: list[Exception] = []

    def watched(kind: Any) -> type:
        def destroy(self: object) -> Callable[[object], None]:
            # `devres.resource` keeps its function on the instance, which a property overrules.
            own = vars(self).get("destroy") or super(subclass, self).destroy

            @functools.wraps(own)
            def watch(plan: object) -> None:
                try:
                    own(plan)
                except Exception as error:
                    failures.append(error)

            return watch

        subclass = type(kind)(kind.__name__, (kind,), {"destroy": property(destroy)})
        return subclass

    kinds = {each: type(each) for each in resource.modules() if isinstance(each, DeviceResource)}
    try:
        for each, kind in kinds.items():
            each.clear()
            each.__class__ = watched(kind)
        yield failures
    finally:
        for each, kind in kinds.items():
            each.clear()
            each.__class__ = kind
