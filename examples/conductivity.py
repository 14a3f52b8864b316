"""Recover a conductivity map from voltages, by gradient descent through SciPy's sparse LU solver.

A square plate is grounded at its edge. A current enters at each electrode in turn, and all of
them measure the voltage. Each step factorises once, for all currents and for the backward pass.
The measurements are simulated. Needs `pip install scipy`.
"""

import common
import scipy.sparse
import scipy.sparse.linalg
import torch
from torch.nn import functional
from tqdm import tqdm

import devres

ELECTRODES = 8  # along each side of a square array
NOISE = 0.001
SMOOTHNESS = 2e-4


class Solve(devres.LinearOperator):
    """x ↦ A⁻¹x, for the sparse matrix A that has `values` at `rows` and `columns`."""

    arrays = "numpy"

    def __init__(self, rows, columns, size):
        super().__init__((size,), (size,), dtype=torch.float64)
        self.register_buffer("rows", rows)
        self.register_buffer("columns", columns)
        self.register_buffer("values", None)  # Each call brings its own.

    def build(self, device):
        entries = self.values.double().numpy(), (self.rows.numpy(), self.columns.numpy())
        return scipy.sparse.linalg.splu(scipy.sparse.csc_array(entries, self.input_shape * 2))

    def matvec(self, factors, x):
        return factors.solve(x)

    def rmatvec(self, factors, y):
        return factors.solve(y, trans="H")

    def derivative(self, x, values):  # With y = A⁻¹x, dy = -A⁻¹(dA·y).
        y = self(x)
        return -self(torch.zeros_like(y).index_add(-1, self.rows, values * y[..., self.columns]))


class Plate(torch.nn.Module):
    """Cells of a square grid, each joined to its four neighbours or, at the edge, to the ground."""

    def __init__(self, size):
        super().__init__()
        cells = torch.arange(size * size).reshape(size, size)
        self.one = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
        self.other = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
        self.edge = torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
        rows = torch.cat([self.one, self.other, self.one, self.other, self.edge])
        columns = torch.cat([self.one, self.other, self.other, self.one, self.edge])
        self.solve = Solve(rows, columns, size * size)
        self.places = ((torch.arange(ELECTRODES) + 0.5) * size / ELECTRODES).long()
        self.electrodes = cells[self.places][:, self.places].flatten()

    def matrix_values(self, conductivity):
        """Entries at the same place add up, as the currents out of a cell do."""
        resistivity = 1 / conductivity.flatten()
        link = 2 / (resistivity[self.one] + resistivity[self.other])
        return torch.cat([link, link, -link, -link, 2 / resistivity[self.edge]])

    def forward(self, conductivity):
        """The voltage at each electrode, for a current into each."""
        currents = functional.one_hot(self.electrodes, conductivity.numel()).to(conductivity.dtype)
        return self.solve(currents, values=self.matrix_values(conductivity))[:, self.electrodes]


def inclusions(shape):
    position = common.positions(shape)
    disc = (position - (-0.35 - 0.3j)).abs() < 0.35
    bar = ((position.real - 0.45).abs() < 0.18) & ((position.imag - 0.15).abs() < 0.55)
    return (1 + 1.5 * disc - 0.6 * bar).double()


def recover(plate, measured, shape, steps):
    logarithm = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logarithm], max_iter=steps, line_search_fn="strong_wolfe")

    def objective():
        misfit = (plate(logarithm.exp()) / measured - 1).square().sum()
        edges = sum((logarithm.diff(dim=axis).square() + 1e-4).sqrt().sum() for axis in (0, 1))
        loss = misfit + SMOOTHNESS * edges
        optimizer.zero_grad()
        loss.backward()
        progress.update()
        return loss.detach()

    with tqdm(desc="Fitting", unit=" factorisations") as progress:
        optimizer.step(objective)
    return logarithm.detach().exp()


def main(arguments=None):
    options = common.parse_options("conductivity", __doc__, arguments, size=40, steps=150)
    torch.manual_seed(0)
    plate, truth = Plate(options.size), inclusions((options.size,) * 2)
    measured = plate(truth)
    measured *= 1 + NOISE * torch.randn_like(measured)
    found = recover(plate, measured, truth.shape, options.steps)

    print(f"Uniform guess: {common.relative_error(torch.ones_like(truth), truth):.1%} error")
    caption = f"Recovered: {common.relative_error(found, truth):.1%} error"
    print(caption)
    figure, axes = common.panels(1, 3, "Conductivity from voltages (simulated measurements)")
    common.show(axes[0, 0], truth, "Truth, and the electrodes", white=2.6, colours="viridis")
    axes[0, 0].plot(*torch.cartesian_prod(plate.places, plate.places).T.numpy(), "w.")
    change = measured / plate(torch.ones_like(truth)) - 1
    common.show(axes[0, 1], change, "Change of voltage, for each pair", white=0.6)
    figure.colorbar(common.show(axes[0, 2], found, caption, white=2.6, colours="viridis"))
    print(devres.registry)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
