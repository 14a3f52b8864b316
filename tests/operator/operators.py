"""Operators for the tests, each with the same map in plain torch for a reference."""

import numpy as np
import torch
from torch import nn

import devres
from devres import LinearOperator


def tensor(*shape, dtype=torch.float64, seed=0):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def total(module, field):
    resources = set(map(id, module.modules()))
    rows = [row for row in devres.registry.stats() if id(row.resource) in resources]
    return sum(getattr(row, field) for row in rows)


def hold(module, values):
    if isinstance(values, nn.Parameter):
        module.values = values
    else:
        module.register_buffer("values", values)


class Sines(LinearOperator):
    """A = scale·sin(values), by a library that overwrites its input and reuses its output."""

    arrays = "numpy"

    def __init__(self, values, scale=1.0, shape=(3, 4), dtype=None):
        super().__init__(shape[1], shape[0], dtype=dtype)
        hold(self, values)
        self.scale = scale

    def build(self, device):
        matrix = self.scale * np.sin(self.values.numpy())
        return matrix, {}

    def matvec(self, plan, x):
        return self.multiply(plan[0], x, plan[1])

    def rmatvec(self, plan, y):
        return self.multiply(plan[0].conj().T, y, plan[1])

    def multiply(self, matrix, x, buffers):
        result = x @ matrix.T
        x[...] = np.nan
        buffer = buffers.setdefault((result.shape, result.dtype), result)
        buffer[...] = result
        return buffer

    def derivative(self, x, values):
        return x @ (self.scale * self.values.cos() * values).T.to(x.dtype)

    def dense(self, values=None):
        return self.scale * (self.values if values is None else values).sin()


class BatchedSines(Sines):
    arrays, batched = "torch", True

    def build(self, device):
        return self.scale * self.values.sin()

    def matvec(self, plan, x):
        assert x.ndim == 2
        return x @ plan.T.to(x.dtype)

    def rmatvec(self, plan, y):
        return y @ plan.conj().to(y.dtype)


class Solve(LinearOperator):
    """A = M⁻¹ for M = 4·I + a sparse matrix of the values. Its derivative calls the operator."""

    arrays = "numpy"
    ROWS, COLUMNS = [0, 0, 1, 2, 2], [0, 2, 0, 1, 2]

    def __init__(self, values):
        super().__init__(3, 3)
        hold(self, values)
        self.register_buffer("rows", torch.tensor(self.ROWS))
        self.register_buffer("cols", torch.tensor(self.COLUMNS))

    def build(self, device):
        from scipy.sparse import csc_array  # here, as the GPU tests run without SciPy
        from scipy.sparse.linalg import splu

        entries = self.values.numpy(), (self.rows.numpy(), self.cols.numpy())
        return splu(csc_array(entries, (3, 3)) + csc_array(4 * np.eye(3)))

    def matvec(self, plan, x):
        return plan.solve(x)

    def rmatvec(self, plan, y):
        return plan.solve(y, "H")

    def derivative(self, x, values):
        y = self(x)
        return -self(torch.zeros_like(y).index_add(-1, self.rows, values * y[..., self.cols]))

    def dense(self, values=None):
        values = self.values if values is None else values
        places = torch.eye(9, dtype=values.dtype)[3 * torch.tensor(self.ROWS) + self.cols.cpu()]
        return torch.linalg.inv((values @ places).view(3, 3) + 4 * torch.eye(3))


def make(kind, dtype=torch.float64, seed=0, learned=False):
    values = tensor(*((5,) if issubclass(kind, Solve) else (3, 4)), dtype=dtype, seed=seed) / 2
    return kind(nn.Parameter(values) if learned else values)


def data_for(op, *batch, adjoint=False, seed=1):
    shape = op.output_shape if adjoint else op.input_shape
    return tensor(*batch, *shape, dtype=op.values.dtype, seed=seed)


def both_ways(op, adjoint):
    """The operator and its reference, as functions of the data and the values."""

    def function(x, values):
        return (op.adjoint if adjoint else op)(x, values=values)

    def reference(x, values):
        matrix = op.dense(values)
        return x @ (matrix.conj() if adjoint else matrix.T)

    return function, reference


def in_reals(function, inputs):
    """The function and its inputs with complex numbers as pairs, which jacrev and jacfwd need."""
    if not inputs[0].is_complex():
        return function, inputs

    def wrapped(*pairs):
        return torch.view_as_real(function(*(torch.complex(*pair.unbind(-1)) for pair in pairs)))

    return wrapped, tuple(map(torch.view_as_real, inputs))


def gradients(result, *inputs):
    return torch.autograd.grad(result.abs().square().sum(), inputs)
