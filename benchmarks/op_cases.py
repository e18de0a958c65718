"""Each op as a call to time, for us and for its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

import gcdm_fast as gf
from benchmarks import peers
from benchmarks.timing import DEVICE, ON_GPU, take_turns

BACKENDS = ("cuda", "triton") if ON_GPU else ("auto",)

# (exits, batch, classes)
GRID = [
    *[(7, 1, 100), (5, 1, 1000), (6, 64, 10), (10, 64, 100)],
    *[(7, 1024, 100), (5, 64, 1000), (8, 256, 1000), (8, 1024, 1000)],
]
LARGEST_GPU_SHAPES = [(8, 16384, 1000), (8, 1024, 21843)]
if ON_GPU:
    GRID += LARGEST_GPU_SHAPES
OFF_GRID = [(3, 777, 37), (24, 32, 365), (4, 24, 21843)]
# A small call, and ten times the grid's usual batch.
SMALL_AND_LARGE = [(3, 5, 47), (3, 10240, 201)]


@dataclass(frozen=True)
class OpCase:
    ours: Callable
    peer: Callable
    # On the CPU, as a geometric mean over the grid.
    mean_target: float | None = None
    backward: bool = False
    takes_target: bool = False
    # "tensor"; a "list" of exits; "strided", with the exits innermost but for the classes; or a
    # "step", which is one exit's logits after the evidence so far.
    form: str = "tensor"

    def call(self, function, shape, dtype):
        """`function` on seeded inputs, with its backward pass if the case has one."""
        torch.manual_seed(0)
        logits = (3 * torch.randn(shape, device=DEVICE)).to(dtype)
        if self.form == "strided":
            logits = logits.transpose(0, 1).contiguous().transpose(0, 1)
        leaves = {"list": [*logits], "step": [logits[0].float().exp(), logits[1]]}
        leaves = [x.detach().requires_grad_(self.backward) for x in leaves.get(self.form, [logits])]
        inputs = [leaves] if self.form == "list" else [*leaves]
        if self.takes_target:
            inputs.append(torch.randint(shape[2], shape[1:2], device=DEVICE))
        if not self.backward:
            return partial(function, *inputs)

        def first_output():
            result = function(*inputs)
            return result[0] if isinstance(result, tuple) else result

        upstream = torch.rand_like(first_output())
        return lambda: torch.autograd.grad(first_output(), leaves, upstream)

    def plain_peer(self):
        return partial(self.peer, softplus=fastest_softplus(compiled=False))

    def peers(self):
        return {"plain": self.plain_peer(), "compiled": _compiled(self.peer)}

    def compile_for(self, shape, dtype):
        """Does ahead of time the compiling that a contest on these inputs would start with."""
        for function in (_compiled(self.peer), *(partial(self.ours, backend=b) for b in BACKENDS)):
            self.call(function, shape, dtype)()


CASES = {
    "fuse": OpCase(gf.fuse, peers.fuse, 5),
    "fuse_backward": OpCase(gf.fuse, peers.fuse, 5, backward=True),
    "decide": OpCase(gf.decide, peers.decide, 5),
    "js_loss": OpCase(gf.js_loss, peers.js_loss, 5, backward=True),
    "gcdm_loss": OpCase(gf.gcdm_loss, peers.gcdm_loss, 5, backward=True, takes_target=True),
}

_WITH_TARGET = {"backward": True, "takes_target": True}
OTHER_CASES = {
    "opinion": OpCase(gf.opinion, peers.opinion),
    "opinion_backward": OpCase(gf.opinion, peers.opinion, backward=True),
    "fuse_step": OpCase(gf.fuse_step, peers.fuse_step, form="step"),
    "fuse_step_backward": OpCase(gf.fuse_step, peers.fuse_step, backward=True, form="step"),
    "decide_step": OpCase(gf.decide_step, peers.decide_step, form="step"),
    "evidential_loss": OpCase(gf.evidential_loss, peers.evidential_loss, **_WITH_TARGET),
    "GCDMLoss": OpCase(
        lambda *inputs, backend: _loss_module(backend)(*inputs), peers.gcdm_loss, **_WITH_TARGET
    ),
    "fuse_list": OpCase(gf.fuse, peers.from_list(peers.fuse), form="list"),
    "gcdm_loss_list": OpCase(
        gf.gcdm_loss, peers.from_list(peers.gcdm_loss), form="list", **_WITH_TARGET
    ),
    "fuse_strided": OpCase(gf.fuse, peers.fuse, form="strided"),
}
ALL_CASES = CASES | OTHER_CASES


@cache
def _loss_module(backend):
    return gf.GCDMLoss(backend=backend)


@cache
def _compiled(peer):
    # Each shape compiles anew. The latest one used is looked up first, so the others cost nothing.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    peer = partial(peer, softplus=fastest_softplus(compiled=True))
    return torch.compile(peer, dynamic=False, fullgraph=True)


@cache
def fastest_softplus(compiled):
    """Timed inside the fusion, since on its own torch's softplus does not always show its cost."""
    if ON_GPU:
        return peers.SOFTPLUS_FORMS["softplus"]
    logits = 3 * torch.randn(10, 64, 100, device=DEVICE)
    fuse = torch.compile(peers.fuse, dynamic=False) if compiled else peers.fuse
    forms = peers.SOFTPLUS_FORMS
    times = take_turns({name: partial(fuse, logits, form) for name, form in forms.items()})
    return forms[min(times, key=times.get)]
