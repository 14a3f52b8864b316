"""The entries as torch.compile sees them.

Dynamo refuses an autograd function that has a forward-mode rule, and an operator alone would
lose derivatives under torch.func. So it is told to leave these calls whole; the next stage
traces through them, rules and all, down to the operators. Telling it imports Dynamo, which
takes seconds, so this file is imported only from code that is being compiled.
"""

from typing import Any

import torch
from torch import Tensor

from devres.nufft import entry
from devres.nufft.checks import Settings


def _settings(shape: tuple[int, ...], eps: Any, sign: int, *others: Any) -> Settings:
    # Sizes may be symbolic, and are checked when the graph runs.
    return Settings(tuple(shape), None if eps is None else float(eps), int(sign), *others)


@torch.compiler.allow_in_graph
def transform(
    handle: Tensor | None, trusts_versions: bool, settings: tuple[Any, ...], *rest: Any
) -> Tensor:
    return entry.transform(handle, trusts_versions, _settings(*settings), *rest)


@torch.compiler.allow_in_graph
def type3(handle: Tensor | None, settings: tuple[Any, ...], *rest: Any) -> Tensor:
    return entry.type3(handle, _settings(*settings), *rest)


@torch.compiler.allow_in_graph
def normal(
    handle: Tensor | None, trusts_versions: bool, settings: tuple[Any, ...], *rest: Any
) -> Tensor:
    return entry.normal(handle, trusts_versions, _settings(*settings), *rest)
