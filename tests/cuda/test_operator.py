"""`LinearOperator` on CUDA: host libraries, streams and graphs."""

import pytest
import torch
from torch.testing import assert_close

from tests.cuda.helpers import never_waiting, side_stream
from tests.operator.operators import BatchedSines, Sines, data_for, gradients, make, total


@pytest.mark.parametrize("kind", [Sines, BatchedSines])
def test_values_and_gradients_on_a_side_stream(kind, device):
    op, reference = make(kind, learned=True).to(device), make(kind, learned=True)
    x = data_for(op, 2)
    with torch.cuda.stream(side_stream(device)):
        result = op(x.to(device))
        found = result.cpu(), gradients(result, op.values)[0].cpu()
    expected = x @ reference.dense().T
    assert_close(found, (expected, *gradients(expected, reference.values)))


def test_with_version_checks_neither_pass_waits(device):
    op = make(BatchedSines).to(device)
    op.source_check, x = "version", data_for(op, 2).to(device).requires_grad_()
    expected = gradients(op(x), x)
    with never_waiting(device):
        found = gradients(op(x), x)
    assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:.*CUDA Graph is empty")
def test_it_stays_out_of_the_cuda_graphs_of_a_compiler(device):
    torch.compiler.reset()
    op, reference = make(BatchedSines).to(device), make(BatchedSines)
    run, x = torch.compile(op, backend="cudagraphs", fullgraph=True), data_for(op, 2)
    for _ in range(4):
        assert_close(run(x.to(device)).cpu(), x @ reference.dense().T)
        op.values.data.mul_(0.5), reference.values.mul_(0.5)
    assert total(op, "builds") == 4
