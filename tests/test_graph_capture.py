import gc

import pytest
import torch

from gcdm_fast.graph_capture import GraphFamily
from tests.training.helpers import needs_gpu

pytestmark = needs_gpu


@pytest.mark.parametrize("failure", [lambda x: x.sum().item(), lambda x: (x + 1, 1 / 0)])
def test_cuda_works_as_before_after_a_failed_capture(failure):
    values, family = torch.ones(8, device="cuda"), GraphFamily()
    stream = torch.cuda.current_stream()
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        family.capture(lambda: failure(values))
    assert torch.cuda.current_stream() == stream
    assert gc.isenabled()
    assert torch.rand(8, device="cuda").max() < 1
    torch.cuda.empty_cache()
    graph, doubled = family.capture(lambda: 2 * values)
    graph.replay()
    assert doubled.sum() == 16


def test_cuda_graphs_outlive_the_workspaces_of_cublas():
    # So long a sum is split, and its parts lie in the workspace.
    rows = torch.randn(2**16, 64, device="cuda", dtype=torch.bfloat16)
    expected = rows.T @ rows
    graph, product = GraphFamily().capture(lambda: rows.T @ rows)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**25, dtype=torch.uint8, device="cuda") for _ in range(4)]
    graph.replay()
    assert torch.equal(product, expected)
    assert not any(map(torch.any, bystanders))
