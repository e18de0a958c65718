"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

import gcdm_fast as gf
from tests.ops.helpers import OPS, assert_close, check, labels_for, random_logits

each_op = pytest.mark.parametrize("op", ["opinion", "fuse", "gcdm_loss"])


def with_gradient(op, logits, backend):
    output = OPS[op](logits, backend=backend)[0]
    return output.detach(), torch.autograd.grad(output.square().sum(), logits)[0]


@each_op
@pytest.mark.parametrize("shape", [(8, 4096, 1000), (3, 300, 21843), (3, 70000, 10)], ids=str)
def test_a_full_device(gpu_backend, op, shape):
    check(op, random_logits(*shape), gpu_backend)


@each_op
def test_a_side_stream(gpu_backend, op):
    source = random_logits(3, 64, 100).cuda()
    expected = with_gradient(op, source.double().requires_grad_(), "reference")
    logits = torch.zeros_like(source)
    # Loading or compiling a kernel would outlast the sleep.
    with_gradient(op, source.clone().requires_grad_(), gpu_backend.name)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the copy.
        torch.cuda._sleep(10**8)
        actual = with_gradient(op, logits.copy_(source).requires_grad_(), gpu_backend.name)
    torch.cuda.synchronize()
    for ours, exact in zip(actual, expected, strict=True):
        assert_close(ours, exact)


@each_op
@pytest.mark.parametrize("classes", [100, 65537])
def test_graph_replay_on_new_data(gpu_backend, op, classes):
    logits = random_logits(3, 4, classes).cuda().requires_grad_()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradient(op, logits, gpu_backend.name)
    with torch.cuda.graph(graph, stream=stream):
        actual = with_gradient(op, logits, gpu_backend.name)
    logits.detach().copy_(random_logits(3, 4, classes, seed=5))
    graph.replay()
    for ours, eager in zip(actual, with_gradient(op, logits, gpu_backend.name), strict=True):
        assert torch.equal(ours, eager)


def test_nothing_waits_for_the_device(gpu_backend):
    logits = random_logits(3, 4, 100).cuda().requires_grad_()
    options = {"exit_weights": [1, 2, 3], "return_parts": True, "backend": gpu_backend.name}
    torch.cuda.set_sync_debug_mode("error")
    try:
        gf.gcdm_loss(logits, labels_for(logits), **options).total.backward()
        gf.decide(logits, backend=gpu_backend.name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.grad.isfinite().all()


@each_op
def test_a_second_gpu(gpu_backend, op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    logits = random_logits(3, 4, 100).to("cuda:1").requires_grad_()
    _, gradient = with_gradient(op, logits, gpu_backend.name)
    assert torch.cuda.current_device() == 0
    assert_close(gradient, with_gradient(op, logits.double(), "reference")[1])


def test_more_than_two_billion_elements(gpu_backend):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    logits = torch.randn(2, 2**20 + 8, 1024, device="cuda", dtype=torch.bfloat16)
    tail = logits[:, -4:].double().requires_grad_()
    assert_close(gf.fuse(logits, backend=gpu_backend.name)[0][:, -4:], gf.fuse(tail)[0])
    gf.js_loss(logits.requires_grad_(), reduction="sum", backend=gpu_backend.name).backward()
    gf.js_loss(tail, reduction="sum").backward()
    assert_close(logits.grad[:, -4:], tail.grad, tolerance=2**-8)


def test_a_label_out_of_range_is_a_device_side_assertion(gpu_backend):
    program = (
        "import torch, gcdm_fast as gf; torch.set_default_device('cuda'); "
        f"gf.gcdm_loss(torch.ones(2, 2, 5), torch.tensor([0, 5]), backend={gpu_backend.name!r})"
        ".item()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode
    assert "target is out of bounds" in result.stdout + result.stderr
