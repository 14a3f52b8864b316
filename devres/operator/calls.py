"""One call of a linear map, and its rules for reverse mode, forward mode and vmap.

Each rule is written in further calls of the same map on the same plan, so every order follows.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from devres import _torch
from devres.operator import graphs, handles
from devres.operator.linear_map import FrozenCall, FrozenMap, LinearMap, pull_back

Rule = Literal["gradients", "tangent", "adjoint tangent"]


class Call:
    """The first computation freezes a call. From then on the tensors that are passed only tie
    results to their history, and the values come from the snapshots, so no edit can reach them.

    While a graph is traced there is nothing to freeze yet, and a token stands for what will be.
    """

    frozen: FrozenMap | None = None
    token: Tensor | None = None
    for_backward = False

    def __init__(
        self, linear_map: LinearMap, owner: nn.Module | Tensor | None, names: tuple[str, ...]
    ) -> None:
        self.linear_map, self.names = linear_map, names
        self.owner = owner  # in a graph, its handle
        self.names_read = names  # of the tensors whose values a computation still needs

    @property
    def is_frozen(self) -> bool:
        return self.frozen is not None or self.token is not None

    def anew(self) -> "Call":
        return Call(self.linear_map, self.owner, self.names)

    @_torch.never_compiled  # Dynamo would get here after a graph break in the caller
    def apply(self, tensors: Sequence[Tensor], x: Tensor, adjoint: bool) -> Tensor:
        if self.frozen is not None and _torch.are_ordinary(x, tensors):  # a plain backward pass
            return self.run(x, self.read(tensors), adjoint)
        if _torch.is_old_vmapped(x):
            return _torch.through_old_vmap(lambda x: [self.apply(tensors, x, adjoint)], x)[0]
        if _drops_autograd_functions(x):
            # The operator's autograd kernel leads back here when the graph runs.
            return self._record(x, tensors, tensors, adjoint)[0]
        return self.with_autograd(tensors, x, adjoint)

    def with_autograd(self, tensors: Sequence[Tensor], x: Tensor, adjoint: bool) -> Tensor:
        if _torch.are_transforms_active():
            function: type[_Apply] = _ApplyUnderTransforms
        elif needs_derivative(x) or any(map(needs_derivative, tensors)):
            function = _Apply
        else:
            return self.compute(x, tensors, adjoint)
        with _torch.accumulators_held([x, *tensors]):
            return function.apply(self, adjoint, x, *tensors)

    def compute(self, x: Tensor, tensors: Sequence[Tensor], adjoint: bool) -> Tensor:
        """Below autograd: on the plan if nothing needs to see the call, else by the operator."""
        read = self.read(tensors)
        if self.token is None and can_run(x, read):
            return self.run(x, read, adjoint)
        with _torch.below_autograd():
            result, token = self._record(x, tensors, read, adjoint)
        if self.for_backward and not self.is_frozen:
            self.token, self.names_read = token, self._unfrozen_names()
        return result

    def run(self, x: Tensor, read: Sequence[Tensor], adjoint: bool) -> Tensor:
        named = dict(zip(self.names_read, read, strict=True)) if read else {}
        if self.frozen is None:
            owner = self._find_owner()
            self.frozen = self.linear_map.freeze(owner, x, named, adjoint, self.for_backward)
            if named:
                self.names_read = self._unfrozen_names()
                named = {name: named[name] for name in self.names_read}
        return self.frozen.compute(x, adjoint, **named)

    def derive(
        self, rule: Rule, varied: tuple[str, ...], data: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """From x and y, the gradients of those varied; or from x and their tangents, A x's."""
        if any(map(_torch.is_old_vmapped, data)):
            return _torch.through_old_vmap(lambda *d: self.derive(rule, varied, d, tensors), *data)
        named = dict(zip(self.names, tensors, strict=True))
        passed = tuple(n for n, t in named.items() if n in self.names_read or needs_derivative(t))
        inputs = [*data, *map(named.__getitem__, passed)]
        inputs = [each if needs_derivative(each) else each.detach() for each in inputs]
        if self.frozen is not None or (self.token is None and not _torch.count_dispatch_modes()):
            return self.run_rule(rule, varied, passed, *inputs)
        if rule == "gradients":
            results = [graphs.TensorMeta.of(named[name]) for name in varied]
        else:
            shape = self.linear_map.result_shape(data[0], named, rule == "adjoint tangent")
            results = [graphs.TensorMeta.of(data[0])._replace(shape=tuple(shape))]
        return graphs.Derivative(self._subject(), [(rule, varied, passed)], results)(*inputs)

    def run_rule(
        self, rule: Rule, varied: tuple[str, ...], passed: tuple[str, ...], *inputs: Tensor
    ) -> list[Tensor]:
        """The inputs are the data, followed by the tensors that `passed` names."""
        count = len(inputs) - len(passed)
        (x, *others), tensors = inputs[:count], dict(zip(passed, inputs[count:], strict=True))
        if self.frozen is not None:
            for name, snapshot in self.frozen.tensors().items():
                live = tensors.get(name)
                tensors[name] = snapshot.detach() if snapshot.layout == torch.strided else snapshot
                if live is not None:
                    tensors[name] = _WithHistory.apply(tensors[name], live.to(snapshot.device))

        def apply(x: Tensor, adjoint: bool, **unfrozen: Tensor) -> Tensor:
            return self.apply([unfrozen.get(n, tensors[n]) for n in self.names], x, adjoint)

        call = FrozenCall(self._find_owner(), self.frozen, tensors, apply)

        if rule == "gradients":
            gradients = self.linear_map.gradients(call, x, others[0], varied)
            return [gradients[name] for name in varied]
        tangents = dict(zip(varied, others, strict=True))
        if rule == "tangent":
            return [self.linear_map.derivative(call, x, tangents)]
        # The derivative of Aᴴ is the adjoint of that of A.
        zero = x.new_zeros(self.linear_map.result_shape(x, tensors, True))
        return pull_back(lambda v: [self.linear_map.derivative(call, v, tangents)], [zero], [x])

    def _unfrozen_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in self.linear_map.unfrozen)

    def read(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(self.names_read) == len(tensors):
            return tensors
        return [tensors[self.names.index(name)] for name in self.names_read]

    def _find_owner(self) -> nn.Module:
        if not isinstance(self.owner, nn.Module):
            found = handles.find(self.owner)
            self.owner = self.linear_map.default_owner() if found is None else found
        return self.owner

    def _subject(self) -> graphs.Subject:
        """A frozen call needs only a handle."""
        if self.is_frozen:
            return handles.handle_for(self) if self.token is None else self.token, "", ()
        handle = handles.handle_for(self.owner) if isinstance(self.owner, nn.Module) else self.owner
        return handle, graphs.describe(self.linear_map, self.names), self.linear_map.shape

    def _record(
        self, x: Tensor, tensors: Sequence[Tensor], read: Sequence[Tensor], adjoint: bool
    ) -> tuple[Tensor, Tensor]:
        named = dict(zip(self.names, tensors, strict=True))
        # Only fake tensors need the shape, and torch.jit.trace would see its sizes as tensors.
        shape = () if _torch.is_jit_tracing() else self.linear_map.result_shape(x, named, adjoint)
        freezes = self.for_backward and not self.is_frozen
        outputs: tuple[Tensor, Tensor] = torch.ops.devres.apply(
            x, read, *self._subject(), shape, adjoint, freezes
        )
        return outputs


def needs_derivative(tensor: Tensor) -> bool:
    """Also true where one cannot tell, as under vmap, whose wrapper hides the tensor within."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or _torch.is_transformed(tensor):
        return True
    if _torch.is_old_vmapped(tensor):
        return True
    return graphs.unpack_dual(tensor)[1] is not None


def can_run(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have values, and no tracer or dispatch mode needs to see the call."""
    return (
        _torch.has_own_memory(x)
        and not _torch.count_dispatch_modes()
        and all(map(_torch.has_own_memory, tensors))
    )


def _drops_autograd_functions(x: Tensor) -> bool:
    """True under torch.jit.trace, torch.export and functionalize, whose results may be trained."""
    if _torch.are_transforms_active():
        return _torch.is_functionalized(x)
    return _torch.is_jit_tracing() or torch.compiler.is_exporting()


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, adjoint: bool, x: Tensor, *tensors: Tensor) -> Tensor:
        result = _ApplyUnderTransforms.forward(call, adjoint, x, *tensors)
        _ApplyUnderTransforms.setup_context(ctx, (call, adjoint, x, *tensors), result)
        return result

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad,), call = grads, ctx.call
        if call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its plans have been "
                "released. Pass retain_graph=True to the first backward()."
            )
        x, tensors = _saved(ctx) if ctx.tensors else (None, [])
        if _torch.is_last_backward():
            ctx.call = ctx.tensors = None  # so that a loss which is kept holds no plan
        if grad is None:
            return (None,) * (3 + len(tensors))
        by_data = call.apply(tensors, grad, not ctx.adjoint) if ctx.needs_input_grad[2] else None
        # A pass that asks only for the data's gradient, as a step of an unrolled solver does, needs
        # no other. Transposing a `derivative` that calls the operator relies on that to end.
        edges = zip(call.names, ctx.next_functions[1:], strict=True) if x is not None else ()
        varied = tuple(n for n, (node, _) in edges if node is not None and _torch.is_awaited(node))
        if not varied:
            return None, None, by_data, *[None] * len(tensors)

        # Re⟨g, Aᴴ x⟩ equals Re⟨x, A g⟩, so one rule serves both directions.
        data = [grad, x] if ctx.adjoint else [x, grad]
        found = dict(zip(varied, call.derive("gradients", varied, data, tensors), strict=True))
        by_tensors = [
            found[name].to(device) if name in found else None
            for name, device in zip(call.names, ctx.devices, strict=True)
        ]
        return None, None, by_data, *by_tensors

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        call, (by_data, *by_tensors) = ctx.call, tangents[2:]
        given = {n: t for n, t in zip(call.names, by_tensors, strict=True) if t is not None}

        def again() -> Call:
            # No edit can come between a call and its tangent, so a graph needs no token here. One
            # would not survive torch.func.linearize, which keeps a copy of it as a constant.
            return call if call.token is None else call.anew()

        # torch turns forward mode off here, which would make an enclosing jvp see zero.
        with _torch.forward_mode_enabled():
            x, *tensors = map(graphs.primal, ctx.saved_tensors)
            terms = [] if by_data is None else [again().apply(tensors, by_data, ctx.adjoint)]
            if given:
                rule: Rule = "adjoint tangent" if ctx.adjoint else "tangent"
                terms += again().derive(rule, tuple(given), [x, *given.values()], tensors)
            return sum(terms[1:], terms[0])


class _ApplyUnderTransforms(_Apply):
    """torch.func needs `forward` in two halves, a form that doubles the cost of a small call."""

    @staticmethod
    def forward(call: Call, adjoint: bool, x: Tensor, *tensors: Tensor) -> Tensor:  # type: ignore[override]
        call.for_backward = True
        return call.compute(x, tensors, adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call, ctx.adjoint, x, *tensors = inputs
        ctx.tensors = []
        if tensors:
            # Saving a frozen tensor would make backward raise after an edit that cannot affect it.
            read = ctx.call.names_read
            ctx.tensors = [
                None if name in read else (tensor, tensor.grad_fn)
                for name, tensor in zip(ctx.call.names, tensors, strict=True)
            ]
            ctx.devices = [tensor.device for tensor in tensors]
            is_learned = any(ctx.needs_input_grad[3:])
            ctx.save_for_backward(x if is_learned else None, *ctx.call.read(tensors))
        ctx.save_for_forward(x, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], call: Call, adjoint: bool, *inputs: Tensor
    ) -> tuple[Tensor, int]:
        (x, *tensors), axes = inputs, in_dims[2:]
        if axes[0] is not None and all(axis is None for axis in axes[1:]):
            axis = call.linear_map.vmap_axis(dict(zip(call.names, tensors, strict=True)))
            call.for_backward = True
            return call.apply(tensors, x.movedim(axes[0], axis), adjoint), axis

        if not info.batch_size:  # a sum over no items has the shape of one
            item, *own = (t if a is None else t.sum(a) for t, a in zip(inputs, axes, strict=True))
            named = dict(zip(call.names, own, strict=True))
            return item.sum().expand(0, *call.linear_map.result_shape(item, named, adjoint)), 0

        results = []
        for index in range(info.batch_size):
            item, *own = (_item(t, axis, index) for t, axis in zip(inputs, axes, strict=True))
            # Each item has its own plan, unless the call has one and only `unfrozen` tensors vary.
            results.append((call if call.is_frozen else call.anew()).apply(own, item, adjoint))
        return torch.stack(results), 0


class _WithHistory(torch.autograd.Function):
    """The values of a snapshot, with the derivatives of the tensor that it was taken from."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return inputs[0].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[1]


def _item(tensor: Tensor, axis: int | None, index: int) -> Tensor:
    return tensor if axis is None else tensor.select(axis, index)


def _saved(ctx: Any) -> tuple[Tensor | None, list[Tensor]]:
    """The data if a tensor needs a gradient, and the tensors."""
    (x, *read), tensors = ctx.saved_tensors, []
    for name, kept in zip(ctx.call.names, ctx.tensors, strict=True):
        tensor, history = kept or (read.pop(0), None)
        if kept and tensor.grad_fn is not history and torch.is_grad_enabled():
            raise RuntimeError(
                f"An in-place operation changed the history of `{name}` after an operator used it, "
                "so a derivative of its gradient would be wrong. Edit a clone instead."
            )
        tensors.append(tensor)
    return x, tensors
