"""Compiles every Triton kernel for a GPU that need not be here, with its launcher's arguments.

Run as `python -m tests.ops.compile_triton TARGET`; prints one JSON line for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import gcdm_fast as gf
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.gpu.program import Program
from gcdm_fast.inference.runtimes.gpu.slots import Slots, plan_launches
from gcdm_fast.inference.runtimes.gpu.tiling import PRODUCT_TILES
from gcdm_fast.models.multiscale import unit
from gcdm_fast.ops import backends
from gcdm_fast.ops.backends.loading import Loaded
from gcdm_fast.ops.backends.triton import launchers
from gcdm_fast.ops.backends.untried import allow_untried_kernels
from gcdm_fast.training.dense import features, steps
from gcdm_fast.training.dense.gpu.resize import resize
from gcdm_fast.training.dense.gradients import Gradients
from tests.inference.custom_models import with_layer

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


compiled = set()


def compile_instead_of_launching(function, grid):
    def compile_kernel(*arguments, **constants):
        kernel = function.run(*arguments, grid=grid, warmup=True, **constants)
        if kernel.hash not in compiled:
            compiled.add(kernel.hash)
            needs = {"spilled_bytes": spilled_bytes(kernel), "shared_bytes": kernel.metadata.shared}
            print(json.dumps({"kernel": kernel.name, **needs}))

    return compile_kernel


def call_every_op(shape, dtype, **loss_options):
    logits = torch.zeros(shape, dtype=dtype, requires_grad=True)
    target = torch.zeros(shape[1], dtype=torch.int64)
    prior = torch.zeros(shape[1:], requires_grad=True)
    for op, inputs in (
        (gf.opinion, [logits]),
        (gf.fuse, [logits]),
        (gf.fuse_step, [prior, logits[0]]),
    ):
        outputs = op(*inputs)
        torch.autograd.grad(outputs, inputs, [torch.zeros_like(output) for output in outputs])
    gf.decide(logits, "softmax")
    gf.gcdm_loss(logits, target, **loss_options).sum().backward()


def run_a_network():
    for layer in ("depthwise", "gate", "attention", "tokens", "norm first", "maximum rounding up"):
        model = with_layer(layer)
        with torch.no_grad():
            graph = CapturedModel(model, model.input_shape).graph
        program = Program(graph, torch.float32, torch.device("cpu"), tf32=True)
        launches = plan_launches(program, 4)
        slots = Slots(program, 4, launches)
        next(slots.stages([], gf.ExitRule()))
    form, tasks = launches[0][0]
    for tile in PRODUCT_TILES:
        slots.launch(form._replace(tile=tile), tasks, slots.running[0])


def train_a_unit():
    features.takes_gpu_kernels = steps.takes_gpu_kernels = lambda _: True
    source = features.Feature(features.Store(torch.zeros(2, 4, 4, 5, dtype=torch.bfloat16)))
    layers = unit(5, 40, 3, stride=2)
    with torch.no_grad():
        result, backward = steps.unit(source, layers.conv, layers.norm)
        result.grad()
        backward(Gradients())
        resize(source, (8, 8))


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(TARGETS[sys.argv[1]]))
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    backends._loaded["cpu"] = Loaded(launchers, "", ("cpu",))
    allow_untried_kernels()
    call_every_op((3, 1, 10), torch.float16, kind="mse", exit_weights=[1, 2, 3], reduction="none")
    call_every_op((8, 64, 1000), torch.bfloat16)
    call_every_op((2, 3, 21843), torch.float32)
    if sys.argv[1].startswith("sm"):
        run_a_network()
        train_a_unit()
