"""Each op as a call to time, for us and for its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

import gcdm_fast as gf
from benchmarks import peers
from benchmarks.timing import DEVICE, take_turns

ON_GPU = DEVICE.type == "cuda"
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


@dataclass(frozen=True)
class OpCase:
    ours: Callable
    peer: Callable
    # On the CPU, as a geometric mean over the grid.
    mean_target: float
    backward: bool = False
    takes_target: bool = False

    def call(self, function, shape, dtype):
        """`function` on seeded inputs, with its backward pass if the case has one."""
        torch.manual_seed(0)
        logits = (3 * torch.randn(shape, device=DEVICE)).to(dtype)
        target = torch.randint(shape[2], shape[1:2], device=DEVICE)
        inputs = (logits, target) if self.takes_target else (logits,)
        if not self.backward:
            return partial(function, *inputs)
        logits.requires_grad_()

        def first_output():
            result = function(*inputs)
            return result[0] if isinstance(result, tuple) else result

        upstream = torch.rand_like(first_output())
        return lambda: torch.autograd.grad(first_output(), logits, upstream)

    def plain_peer(self):
        return partial(self.peer, softplus=fastest_softplus(compiled=False))

    def peers(self):
        # Nothing compiled for another shape may count towards the limit on recompiling.
        torch.compiler.reset()
        peer = partial(self.peer, softplus=fastest_softplus(compiled=True))
        return {
            "plain": self.plain_peer(),
            "compiled": torch.compile(peer, dynamic=False, fullgraph=True),
        }


CASES = {
    "fuse": OpCase(gf.fuse, peers.fuse, 5),
    "fuse_backward": OpCase(gf.fuse, peers.fuse, 4, backward=True),
    "decide": OpCase(gf.decide, peers.decide, 4),
    "js_loss": OpCase(gf.js_loss, peers.js_loss, 4, backward=True),
    "gcdm_loss": OpCase(gf.gcdm_loss, peers.gcdm_loss, 4, backward=True, takes_target=True),
}


@cache
def fastest_softplus(compiled):
    """Timed inside the fusion, since on its own torch's softplus does not always show its cost."""
    logits = 3 * torch.randn(10, 64, 100, device=DEVICE)
    fuse = torch.compile(peers.fuse, dynamic=False) if compiled else peers.fuse
    forms = peers.SOFTPLUS_FORMS
    times = take_turns({name: partial(fuse, logits, form) for name, form in forms.items()})
    return forms[min(times, key=times.get)]
