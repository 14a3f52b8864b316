"""What a resource's author has to get right: one function for each promise.

Each starts with no plans, and raises if the promise is broken.
"""

import copy
import io
import pickle
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from devres.testing.contract import observation
from devres.testing.contract.interleaving import Turns, in_threads
from devres.testing.contract.trial import SEEDS, Broken, Trial, on_host

_FREE_RUNNING_ROUNDS = 5


def rebuilds_alike(trial: Trial) -> None:
    lease = trial.lease()
    trial.expect(trial.result(lease), "with a second plan built from the same values")
    trial.resource.clear()
    trial.expect(trial.result(lease), "with a lease entered again after an eviction")


def builds_on_the_device(trial: Trial) -> None:
    for device in trial.devices:
        try:
            with trial.lease(device) as plan:
                _expect_only(device, observation.devices_held_by(plan), "holds memory on")
                result = trial.run(plan, device)
                _expect_only(device, {tensor.device for tensor in result}, "gave a result on")
                trial.expect(result, f"on {device} instead of {trial.device}")
        except Broken:
            raise
        except Exception as error:
            raise Broken(f"it works on {trial.device}, but on {device} raised {error!r}") from error


def _expect_only(device: torch.device, found: set[torch.device], verb: str) -> None:
    for other in sorted(found, key=str):
        if other.type == device.type and other.index not in (None, device.index):
            raise Broken(f"the plan for the device {device} {verb} {other}")


def is_reusable(trial: Trial) -> None:
    with trial.lease() as plan:
        for seed in (*SEEDS, 0):
            trial.expect(trial.run(plan, seed=seed), "with a plan that had been used before", seed)


def results_are_the_callers(trial: Trial) -> None:
    with trial.lease() as plan:
        first = trial.run(plan)
        kept, reused = on_host(first), []
        for seed in SEEDS[1:]:
            for later in trial.run(plan, seed=seed):
                reused += [tensor for tensor in first if observation.share_memory(tensor, later)]
        if observation.difference(on_host(first), kept) or any(
            _is_rewritten(tensor, lambda: trial.run(plan)) for tensor in reused
        ):
            raise Broken("the plan returns its own reused buffer, which a later run overwrote")
    trial.resource.clear()
    if observation.difference(on_host(first), kept):
        raise Broken("a result changed when its plan was destroyed")


def _is_rewritten(tensor: Tensor, run: Callable[[], object]) -> bool:
    """Tells a work buffer that is refilled with the same values from a constant."""
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    saved = raw.clone()
    marker = 0 if saved.any() else 1
    raw.fill_(marker)
    try:
        run()
        return bool((raw != marker).any())
    finally:
        raw.copy_(saved)


def follows_threads_and_streams(trial: Trial) -> None:
    in_threads(1, lambda _: trial.result(trial.lease()))
    trial.expect(trial.result(trial.lease()), "with a plan that another thread had built")
    if trial.device.type != "cpu":
        with torch.Stream(trial.device):
            trial.expect(trial.result(trial.lease()), "on another stream")


def runs_concurrently(trial: Trial) -> None:
    sharing = "one plan" if trial.resource.shareable else "a plan each"
    with ExitStack() as stack:
        plans = [stack.enter_context(trial.lease()) for _ in SEEDS]

        def run(thread: int) -> list[Tensor]:
            return on_host(trial.run(plans[thread], seed=thread))

        turns, watch = Turns(), observation.WriteWatch()

        def run_in_turns(thread: int) -> list[Tensor]:
            with watch.mode(thread):
                return turns.run(thread, lambda: run(thread))

        for seed, result in enumerate(in_threads(2, run_in_turns)):
            trial.expect(result, f"in two threads with {sharing}", seed)
        if watch.overwritten is not None:
            raise Broken(
                f"in two threads with {sharing}, one overwrote a tensor of shape "
                f"{tuple(watch.overwritten.shape)} between the other's writing and reading it"
            )
        # Turns cannot split a call into native code; only real overlap shows a race in there.
        for _ in range(_FREE_RUNNING_ROUNDS):
            for seed, result in enumerate(in_threads(len(plans), run)):
                trial.expect(result, f"in {len(plans)} threads with {sharing}", seed)


def survives_copies(trial: Trial) -> None:
    trial.result(trial.lease())
    for kind, duplicate in (("a deep copy", copy.deepcopy), ("an unpickled copy", _repickle)):
        other = duplicate(trial.resource)
        trial.expect(trial.result(other.use(trial.device, *trial.args)), f"with {kind}")
        other.clear()
        trial.expect(trial.result(trial.lease()), f"after the plans of {kind} were destroyed")


def _repickle(resource: Any) -> Any:
    # Code goes by reference, so that a class or lambda defined inside a test is no fault.
    code: list[object] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, type | types.FunctionType):
                return None
            code.append(value)
            return len(code) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return code[index]

    file = io.BytesIO()
    Pickler(file).dump(resource)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def survives_moves(trial: Trial) -> None:
    if (resource := _copy_if_possible(trial.resource)) is None:
        return
    parent = nn.ModuleList([resource])
    for home in (*reversed(trial.devices), torch.device("cpu")):
        parent.to(home)
        result = trial.result(resource.use(trial.device, *trial.args))
        trial.expect(result, f"after a move to {home}")
    resource.clear()


def follows_edits(trial: Trial) -> None:
    if (resource := _copy_if_possible(trial.resource)) is None:
        return
    args = tuple(map(_clone_sources, trial.args))
    trial.result(resource.use(trial.device, *args))
    state = [value for module in resource.modules() for value in vars(module).values()]
    sources = _sources_in((*args, *state, *resource.parameters(), *resource.buffers()))
    for source in {id(source): source for source in sources}.values():
        with torch.no_grad():
            source *= 0.5
        try:
            cold = copy.deepcopy(resource)
            expected = trial.result(cold.use(trial.device, *args))
            cold.clear()
        except Exception:
            break  # The resource is entitled to refuse values that we made up.
        result = trial.result(resource.use(trial.device, *args))
        if problem := observation.difference(result, expected):
            raise Broken(
                f"after a source of shape {tuple(source.shape)} was edited, run gave {problem}, "
                "compared with a new plan"
            )
    resource.clear()


def _copy_if_possible(resource: Any) -> Any:
    try:
        return copy.deepcopy(resource)
    except Exception:
        return None  # survives_copies reports that, once.


def _clone_sources(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_clone_sources, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _sources_in(value: Any) -> Iterator[Any]:
    """Those that can be scaled in place. Integers are left alone: they are often indices."""
    if type(value) is tuple:
        for element in value:
            yield from _sources_in(element)
    elif isinstance(value, Tensor):
        if (value.is_floating_point() or value.is_complex()) and 0 not in value.stride():
            yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fc" and value.flags.writeable:
        yield value


class Promise(NamedTuple):
    check: Callable[[Trial], None]
    words: str
    repair: str


REPEATABLE = Promise(
    rebuilds_alike,
    "The same values give the same plan",
    "Let build depend only on the device, its arguments and the resource's attributes, not on "
    "globals or random numbers. Let run draw random inputs from torch only.",
)
REUSABLE = Promise(
    is_reusable,
    "A plan can be used again",
    "Reset the plan's working state at the start of each use.",
)


def promises_of(resource: Any) -> list[Promise]:
    if resource.shareable:
        concurrent = Promise(
            runs_concurrently,
            "A shareable plan serves several threads at once",
            "Set shareable = False, so that each thread is lent a plan of its own.",
        )
    else:
        concurrent = Promise(
            runs_concurrently,
            "Plans that are lent at the same time share nothing",
            "Make all working memory in build, not in a global, a class attribute or a cache.",
        )
    return [
        Promise(
            builds_on_the_device,
            "A plan is built on the device that was asked for",
            "Pass build's `device` to all that it makes; many libraries default to device 0.",
        ),
        Promise(
            results_are_the_callers,
            "A result belongs to the caller",
            "Return a new tensor, or clone the buffer before the lease ends.",
        ),
        Promise(
            follows_threads_and_streams,
            "A plan works in any thread, and is built for any stream",
            "Keep nothing of a plan in thread-local storage, and take the stream in build.",
        ),
        concurrent,
        Promise(
            survives_copies,
            "Copies are independent",
            "Keep only plain values and tensors on the resource, and make native objects in build.",
        ),
        Promise(
            survives_moves,
            "Moving the model changes no result",
            "Take the device from build's argument, and free only the given plan in destroy.",
        ),
        Promise(
            follows_edits,
            "A plan is never stale",
            "Let update refresh all that build derives from the sources, or return False.",
        ),
    ]
