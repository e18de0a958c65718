"""Threads, processes, imports, and a missing extension."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

import gcdm_fast as gf
from gcdm_fast.cli.main import app
from tests.ops.helpers import OPS, random_logits, values_and_gradient


def python(program):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize("op", ["fuse", "gcdm_loss"])
def test_calls_from_several_threads(op):
    inputs = [random_logits(4, 64, 100 + 500 * seed, seed=seed) for seed in range(8)]
    run = lambda logits: values_and_gradient(OPS[op], logits, "cpu")  # noqa: E731
    with ThreadPoolExecutor(4) as pool:
        for logits, results in zip(inputs, pool.map(run, inputs), strict=True):
            assert all(torch.equal(*pair) for pair in zip(results, run(logits), strict=True))


def test_a_forked_child_of_a_parent_that_used_threads():
    logits = random_logits(4, 256, 100)
    expected = gf.decide(logits).label.tolist()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(gf.decide(logits).label.tolist()))
    child.start()
    try:
        assert results.get(timeout=60) == expected
    finally:
        child.kill()


def test_the_loss_leaves_subnormals_switched_on():
    gf.js_loss(random_logits(4, 256, 100))
    assert (torch.full((2**18,), 1e-38) / 100).view(torch.int32).all()


def test_the_ops_load_no_heavy_package():
    heavy = "{'triton', 'matplotlib', 'torchvision', 'torch._dynamo'}"
    program = (
        "import sys, torch, gcdm_fast as gf\n"
        "gf.js_loss(torch.zeros(2, 2, 2, requires_grad=True)).backward()\n"
        f"print({heavy} & set(sys.modules))"
    )
    assert python(program).stdout == "set()\n"


def test_without_the_extension_or_triton():
    result = python(
        "import sys\n"
        "sys.modules['gcdm_fast.ops.backends._native'] = sys.modules['triton'] = None\n"
        "import torch, gcdm_fast as gf\n"
        "for _ in range(2): assert gf.decide(torch.eye(3)[None]).label.tolist() == [[0, 1, 2]]\n"
        "from gcdm_fast.cli.main import app\n"
        "app(['info', '--json'])"
    )
    assert result.stderr.count("the compiled extension did not load") == 1
    backends = json.loads(result.stdout)["backends"]
    assert [name for name, status in backends.items() if status["available"]] == ["reference"]
    assert "_native" in backends["cpu"]["detail"]
    assert "Triton did not load" in backends["triton"]["detail"]


def test_info_shows_the_instruction_set():
    status = gf.backend_status()["cpu"]
    assert status.available
    assert status.detail in CliRunner().invoke(app, ["info"]).output
