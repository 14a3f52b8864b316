"""The operators that graphs exported with the first release call.

Each is now ordinary code around today's operators, from which it gets its shapes and derivatives.
Their handles named a module of the exporting process, so the functions' plans serve instead.
"""

from typing import Any

import torch
from torch import Tensor

from devres.nufft import transforms
from devres.nufft.checks import Settings
from devres.nufft.normal import normal
from devres.nufft.store import SHARED

_SETTINGS = "SymInt[] shape, float? eps, int sign, bool fft_order, str? norm, str backend"
_library = torch.library.Library("devres_nufft", "DEF")


def _transform(
    data: Tensor,
    points: Tensor,
    targets: Tensor | None,
    handle: Tensor | None,
    kind: int,
    shape: list[int],
    *others: Any,
) -> Tensor:
    return transforms.transform(
        SHARED, Settings(tuple(shape), *others), kind, data, points, targets
    )


def _normal(
    x: Tensor,
    points: Tensor,
    weights: Tensor | None,
    maps: Tensor | None,
    handle: Tensor | None,
    shape: list[int],
    *others: Any,
) -> Tensor:
    return normal(SHARED, Settings(tuple(shape), *others), x, points, weights, maps, None, "auto")


for _schema, _function in [
    (
        "transform(Tensor data, Tensor points, Tensor? targets, Tensor? handle, int kind, "
        f"{_SETTINGS}) -> Tensor",
        _transform,
    ),
    (
        "normal(Tensor x, Tensor points, Tensor? weights, Tensor? maps, Tensor? handle, "
        f"{_SETTINGS}) -> Tensor",
        _normal,
    ),
    ("snapshot(Tensor points) -> Tensor", torch.clone),
]:
    _library.impl(_library.define(_schema), _function, "CompositeImplicitAutograd")
