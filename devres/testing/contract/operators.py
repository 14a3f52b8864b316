"""What the author of a `LinearOperator` has to get right besides. All goes through its calls."""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor

from devres.core import standing_in, state_tensors
from devres.operator import LinearOperator
from devres.testing.contract import observation
from devres.testing.contract.trial import Broken, Trial, promise

_DTYPES = torch.complex128, torch.complex64, torch.float64, torch.float32
# Each of n vectors meets each of n others, so the mismatch of an adjoint comes from n² products.
_PROBES = 4
# Relative steps of the finite differences. Large ones bend and small ones round: the best counts.
_STEPS = 1e-3, 1e-2, 1e-4, 1e-5, 1e-6
_DERIVATIVE_TOLERANCE = 5e-3


class OperatorTrial(Trial):
    """An operator takes its own leases, so here the "plan" is the operator and its keywords."""

    dtypes: list[torch.dtype]  # that the operator accepts, the most telling first

    @classmethod
    def start(
        cls, op: LinearOperator, keywords: dict[str, Tensor], places: list[torch.device]
    ) -> Self:
        def work(calls: list[Callable[[Tensor], Tensor]], device: torch.device) -> list[Tensor]:
            return [
                call(torch.randn(shape, dtype=trial.dtypes[0], device=device))
                for call, shape in zip(calls, trial.shapes, strict=False)
            ]

        given = {name: tensor for name, tensor in keywords.items() if tensor is not None}
        trial = cls(op, work, (), given, places)
        # If it accepts none, the first promise reports the error for torch's usual dtype.
        accepted = [op.dtype] if op.dtype else list(filter(trial._accepts, _DTYPES))
        trial.dtypes = accepted or [torch.float32]
        return trial

    def _accepts(self, dtype: torch.dtype) -> bool:
        try:
            for call, shape in zip(self.calls, self.shapes, strict=False):
                call(self.random(shape, dtype))
        except Exception:
            return False
        return True

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.resource.input_shape, self.resource.output_shape]

    @property
    def calls(self) -> list[Callable[[Tensor], Tensor]]:
        """A, and Aᴴ if the operator has one."""
        op = self.resource
        methods = [op, op.adjoint] if _defines(op, "rmatvec") else [op]
        return [functools.partial(method, **self.kwargs) for method in methods]

    def lease(self, device: torch.device | None = None) -> AbstractContextManager[object]:
        return contextlib.nullcontext(self.calls)

    def own_lease(self, device: torch.device) -> AbstractContextManager[object]:
        """One like those that the operator takes for data on that device."""
        op = self.resource
        return standing_in(op, self.kwargs).use("cpu" if op.arrays == "numpy" else device)

    def devices_held_by(self, plan: object, device: torch.device) -> set[torch.device]:
        with self.own_lease(device) as built:
            return observation.devices_held_by(built)

    def build_for_two_threads(self) -> None:
        with self.own_lease(self.device), self.own_lease(self.device):
            pass

    def random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype).to(self.device)

    def tolerance(self, dtype: torch.dtype) -> float:
        """Half the digits, but no more than approximate libraries commonly give.

        Without a dtype of its own, an operator may work in single precision whatever it is given.
        """
        least = 1e-5 if self.resource.dtype else torch.finfo(torch.float32).eps ** 0.5
        return max(torch.finfo(dtype).eps ** 0.5, least)


def _defines(op: LinearOperator, method: str) -> bool:
    return getattr(type(op), method, None) is not getattr(LinearOperator, method, None)


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128)


def _mismatch(got: Tensor, wanted: Tensor) -> float:
    """Their distance, as a share of the larger one's norm. Infinite if either is not finite."""
    got, wanted = _exact(got), _exact(wanted)
    distance = (got - wanted).norm()
    share = distance / torch.maximum(got.norm(), wanted.norm())
    return float(share.nan_to_num(torch.inf)) if distance else 0.0


@promise(
    "The map is linear",
    "Move offsets, clipping, magnitudes and the like out of the operator. Autograd takes the "
    "adjoint for its derivative, which holds only for a linear map.",
)
def is_linear(trial: OperatorTrial) -> None:
    directions = zip(("matvec", "rmatvec"), trial.calls, trial.shapes, strict=False)
    for (name, call, shape), dtype in itertools.product(directions, trial.dtypes):
        tolerance = trial.tolerance(dtype)
        u, v = both = trial.random((2, *shape), dtype)
        of_u, of_v = call(u), call(v)
        for a, b in (0.5, -2), (-1000, 0):
            if (off := _mismatch(call(a * u + b * v), a * of_u + b * of_v)) > tolerance:
                raise Broken(f"{name} of a·u + b·v is off by {off:.2%}, for a={a} and b={b}")
        if dtype.is_complex and (off := _mismatch(call(1j * u), 1j * of_u)) > tolerance:
            raise Broken(
                f"{name} of i·u differs from i times {name} of u by {off:.2%}",
                "Do not conjugate the data or drop its imaginary part. For a real operator, "
                "pass a real dtype to __init__: complex data then goes by parts.",
            )
        if (off := _mismatch(call(both), torch.stack([of_u, of_v]))) > tolerance:
            raise Broken(
                f"{name} of a batch differs from {name} of its items by {off:.2%}",
                "With batched = True, the first axis counts the items: keep them apart.",
            )


@promise(
    "rmatvec is the adjoint of matvec",
    "Use the exact transpose of matvec, not an inverse or a back-projector with another "
    "discretisation. Otherwise every gradient through the operator is off by about as much.",
)
def has_its_adjoint(trial: OperatorTrial) -> None:
    if len(trial.calls) == 1:
        return
    (forward, adjoint), dtype = trial.calls, trial.dtypes[0]
    xs, ys = (trial.random((_PROBES, *shape), dtype) for shape in trial.shapes)
    tolerance = trial.tolerance(dtype)

    def products(call: Callable[[Tensor], Tensor], inputs: Tensor, others: Tensor) -> Tensor:
        results = torch.stack([_exact(call(each)).flatten() for each in inputs])
        return results @ _exact(others).reshape(_PROBES, -1).mH

    # For random vectors, these differ relatively by as much as the two matrices do.
    wanted, got = products(forward, xs, ys), products(adjoint, ys, xs).mH
    if (off := _mismatch(got, wanted)) <= tolerance:
        return
    seen = f"⟨A x, y⟩ and ⟨x, Aᴴ y⟩ differ by {off:.2%}"
    if _mismatch(products(lambda y: adjoint(y.conj()).conj(), ys, xs).mH, wanted) <= tolerance:
        raise Broken(
            f"{seen}, because rmatvec is the transpose without the conjugate",
            "Conjugate the operator's coefficients in rmatvec.",
        )
    factor = complex((got.conj() * wanted).sum() / wanted.abs().square().sum())
    if factor and _mismatch(got, factor.conjugate() * wanted) <= tolerance:
        number = factor.real if abs(factor.imag) <= tolerance * abs(factor) else factor
        raise Broken(
            f"{seen}, because rmatvec is {number:.5g} times the adjoint",
            "Divide the result of rmatvec by that scale factor. An inverse FFT, for one, "
            "is the adjoint divided by the size.",
        )
    raise Broken(f"{seen}, which neither a conjugate nor a scale factor explains")


@promise(
    "derivative is the derivative of matvec",
    "Return (dA)·x for the tangents that are passed, in differentiable torch code. Any of the "
    "tensors may come alone, so give each a default of None if there are several.",
)
@torch.enable_grad()
def has_its_derivative(trial: OperatorTrial) -> None:
    op = trial.resource
    if not _defines(op, "derivative"):
        return
    named = inspect.signature(op.derivative).parameters
    tensors = state_tensors(op) | trial.kwargs
    learned = [
        name
        for name, tensor in tensors.items()
        if tensor.requires_grad
        or (name in named and (tensor.is_floating_point() or tensor.is_complex()))
    ]
    fixed = {name: tensor.detach() for name, tensor in tensors.items()}
    x = trial.random(op.input_shape, trial.dtypes[0])

    def call(changed: dict[str, Tensor]) -> Tensor:
        return standing_in(op, fixed | changed)(x)

    for names in [[name] for name in learned] + [learned] * (len(learned) > 1):
        _compare_with_differences(call, {name: fixed[name] for name in names}, op.clear)


def _compare_with_differences(
    call: Callable[[dict[str, Tensor]], Tensor], at: dict[str, Tensor], clear: Callable[[], None]
) -> None:
    names = " and ".join(at)
    # In proportion to each value, so that a step changes no sign, but zeros move too.
    sizes = {
        name: torch.where(t == 0, t.abs().mean().item() or 1, t.abs()) for name, t in at.items()
    }
    tangents = {name: torch.randn_like(at[name]) * size for name, size in sizes.items()}
    claimed = torch.func.jvp(call, (at,), (tangents,))[1]

    mismatches, refusal = [], None
    for step in _STEPS:
        clear()  # or the resource would warn that it keeps rebuilding
        try:
            after, before = (
                call({name: at[name] + sign * step * tangents[name] for name in at})
                for sign in (1, -1)
            )
        except Exception as error:  # The operator is entitled to refuse values that we made up.
            refusal = error
            continue
        mismatches.append(_mismatch(claimed, (after - before) / (2 * step)))
        if mismatches[-1] <= _DERIVATIVE_TOLERANCE:
            break
    if not mismatches:
        warnings.warn(f"check_resource could not vary {names}: {refusal!r}.", stacklevel=1)
    elif min(mismatches) > _DERIVATIVE_TOLERANCE:
        raise Broken(f"for {names}, it differs from finite differences by {min(mismatches):.2%}")

    # Reverse mode transposes `derivative`, which fails where that leaves torch or is not linear.
    cotangent = claimed + torch.randn_like(claimed) * claimed.abs().mean()
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in at.items()}
    gradients = torch.autograd.grad(
        call(leaves), list(leaves.values()), cotangent, materialize_grads=True
    )
    pairs = [(cotangent, claimed), *zip(gradients, tangents.values(), strict=True)]
    forward, *reverse = ((_exact(a).conj() * _exact(b)).sum().real for a, b in pairs)
    if (off := _mismatch(torch.stack(reverse).sum(), forward)) > _DERIVATIVE_TOLERANCE:
        raise Broken(
            f"for {names}, its gradient is off by {off:.2%}",
            "Keep derivative linear in its tangents, and let them pass through neither NumPy nor "
            "detach().",
        )


# In this order: only a linear map has an adjoint, and gradients go through both.
PROMISES = [is_linear, has_its_adjoint, has_its_derivative]
