"""The registered ops, under opcheck, torch.compile and torch.export."""

import subprocess
import sys

import pytest
import torch

import gcdm_fast as gf
from gcdm_fast.ops.loss_options import gcdm_options, js_options
from tests.ops.helpers import assert_close, labels_for, random_logits


def registered_calls(logits, backend):
    prior = logits[0].detach().abs().float().requires_grad_()
    exit_logits = logits[1].detach().requires_grad_()
    weighted = gcdm_options(2, None, (0.5, 1), False, "softmax", (0.9, 1), 0.1, "mean")
    first = torch.tensor([0], device=logits.device)
    return {
        "opinion": (logits, None, backend),
        "fuse": (logits, None, backend),
        "fuse:step": (exit_logits, prior, backend),
        "decide": (logits.detach(), None, backend, False, False),
        "decide:step": (exit_logits.detach(), prior.detach(), backend, True, True),
        "loss": (logits, labels_for(logits), backend, *weighted),
        "loss:ignored": (logits, labels_for(logits).index_fill(0, first, -100), backend, *weighted),
        "loss:js": (logits, None, backend, *js_options((0.5, 1), False, "none")),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("call", registered_calls(torch.zeros(2, 1, 1), ""))
def test_opcheck(named_backend, call, dtype):
    if named_backend.is_emulated and dtype != torch.float32:
        pytest.skip("too slow in the interpreter")
    logits = random_logits(2, 3, 5).to(named_backend.device, dtype).requires_grad_()
    op = getattr(torch.ops.gcdm_fast, call.split(":")[0]).default
    results = torch.library.opcheck(op, registered_calls(logits, named_backend.name)[call])
    assert set(results.values()) == {"SUCCESS"}


def every_op(logits, target, backend="auto"):
    on = {"backend": backend}
    step = gf.fuse_step(gf.fuse_step(None, logits[0], **on).evidence, logits[1], **on)
    parts = gf.gcdm_loss(logits, target, exit_weights=[0.9, 0.9, 1], return_parts=True, **on)
    total = (
        gf.opinion(logits, **on).belief.square().sum()
        + gf.fuse(list(logits), **on).evidence.sin().sum()
        + step.uncertainty.sum()
        + gf.js_loss(logits, **on)
        + gf.evidential_loss(logits, target, "mse", **on)
        + parts.total
    )
    decisions = *gf.decide(logits, **on), *gf.decide_step(step.evidence, logits[2], **on)[1]
    return total, parts.js, *decisions


def assert_same_results(function, logits):
    target = labels_for(logits)
    actual, expected = function(logits, target), every_op(logits.double(), target)
    for ours, exact in zip(actual, expected, strict=True):
        assert_close(ours, exact)
    assert_close(*(torch.autograd.grad(results[0], logits)[0] for results in (actual, expected)))


def test_compile_with_a_changing_batch(named_backend):
    torch.compiler.reset()
    function = torch.compile(
        lambda logits, target: every_op(logits, target, named_backend.name),
        fullgraph=True,
        backend="aot_eager" if named_backend.is_emulated else "inductor",
    )
    for index, batch in enumerate((4, 6, 9)):
        # The second size makes the batch dynamic, after which nothing is compiled again.
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            logits = random_logits(3, batch, 5).to(named_backend.device)
            assert_same_results(function, logits.requires_grad_())


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_compile_the_module_with_everything_dynamic(name):
    torch.compiler.reset()
    module = gf.GCDMLoss(0.3, label_smoothing=0.1, temperatures=(0.5, 2.0), backend=name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (4, 7):
        logits = random_logits(3, batch, 5)
        assert_close(compiled(logits, labels_for(logits)), module(logits, labels_for(logits)))


def test_a_compiled_graph_holds_the_kernel():
    torch.compiler.reset()
    graphs = []
    capture = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    torch.compile(gf.fuse, fullgraph=True, backend=capture)(random_logits(2, 3, 5))
    assert "gcdm_fast.fuse" in graphs[0].code


def test_first_use_inside_a_compiled_function():
    program = (
        "import torch, gcdm_fast as gf\n"
        "f = torch.compile(lambda x: gf.fuse(x).evidence, fullgraph=True, backend='eager')\n"
        "print(tuple(f(torch.zeros(2, 3, 4)).shape))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(2, 3, 4)\n"


class EveryOp(torch.nn.Module):
    def forward(self, logits, target):
        return every_op(logits, target)


def test_an_exported_program_needs_only_torch():
    example = random_logits(3, 4, 5)
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        EveryOp(), (example, labels_for(example)), dynamic_shapes=({1: batch}, {0: batch})
    )
    assert not any("gcdm_fast" in str(node.target) for node in program.graph.nodes)
    assert_same_results(program.module(), random_logits(3, 7, 5).requires_grad_())


def test_fake_and_meta_tensors():
    with torch._subclasses.FakeTensorMode():
        assert gf.decide(torch.empty(3, 4, 5)).label.shape == (3, 4)
    assert gf.fuse(torch.empty(3, 4, 5, device="meta")).uncertainty.shape == (3, 4)
