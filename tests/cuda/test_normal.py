"""`normal` on CUDA: its forms, CUDA graphs, and grids at the limit of a backend."""

import pytest
import torch

from devres.nufft import Nufft
from tests.cuda.helpers import never_waiting, total, warm_and_capture
from tests.nufft.dense_normal import dense_normal
from tests.nufft.reference import error, random_data, random_points

SHAPE, COUNT = (9, 12), 300
methods = pytest.mark.parametrize("method", ["toeplitz", "transforms"])


def everything(device):
    """Points and images for two frames, and the keywords of `normal`."""
    given = {
        "weights": random_data(2, COUNT, seed=2),
        "maps": random_data(2, 3, *SHAPE, seed=3),
        "basis": random_data(2, COUNT, seed=4),
    }
    points, x = random_points(2, 2, COUNT).to(device), random_data(2, 2, *SHAPE).to(device)
    return points, x, {name: each.to(device) for name, each in given.items()}


@methods
def test_every_tensor_at_once_and_its_gradient(device, backend, method):
    points, x, given = everything(device)
    leaves = [each.requires_grad_() for each in (points, x, *given.values())]
    ours = Nufft(points, SHAPE, backend=backend).normal(x, **given, method=method)
    theirs = dense_normal(x, points, SHAPE, **given)
    assert ours.device == device
    assert error(ours, theirs) < 2e-4
    gradients = (torch.autograd.grad(each.abs().square().sum(), leaves) for each in (ours, theirs))
    assert max(map(error, *gradients)) < 4e-4


@methods
@pytest.mark.parametrize("source_check", ["content", "version"])
def test_a_graph_replays_on_new_images_and_maps(device, backend, method, source_check):
    points, x, given = everything(device)
    op = Nufft(points, SHAPE, backend=backend, source_check=source_check)
    graph, result = warm_and_capture(device, lambda: op.normal(x, **given, method=method), 1)
    x.copy_(random_data(*x.shape, seed=5))
    given["maps"].mul_(0.5)
    graph.replay()
    assert error(result, dense_normal(x, points, SHAPE, **given)) < 2e-4


@methods
@pytest.mark.parametrize("learns_maps", [False, True])
def test_a_warm_training_step_waits_for_nothing(device, backend, method, learns_maps):
    points, x, given = everything(device)
    op = Nufft(points, SHAPE, backend=backend, source_check="version")
    leaves = [each.requires_grad_() for each in [x, given["maps"]][: 1 + learns_maps]]

    def step():
        return torch.autograd.grad(op.normal(x, **given, method=method).real.sum(), leaves)

    first, builds = step(), total(op, "builds")
    with never_waiting(device):
        again = step()
    assert max(map(error, again, first)) < 1e-5
    assert total(op, "builds") == builds


@pytest.mark.parametrize(
    ("side", "resource"), [(384, "kernels"), (448, "transforms"), (512, "transforms")]
)
def test_the_largest_grids_go_to_the_transforms(device, backend, side, resource, monkeypatch):
    """The call is stopped at its first plan. Until then, nothing writes to its large tensors."""
    op = Nufft(torch.zeros(3, 1, device=device), (side,) * 3, backend=backend)
    op.points = op.points.expand(3, 10**8)
    x = torch.zeros((), dtype=torch.complex64, device=device).expand(op.shape)

    def stop(self, *arguments):
        raise InterruptedError

    monkeypatch.setattr(type(getattr(op.plans, resource)), "use", stop, raising=False)
    with pytest.raises(InterruptedError):
        op.normal(x)
