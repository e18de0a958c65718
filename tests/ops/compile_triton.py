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
from gcdm_fast.ops import backends
from gcdm_fast.ops.backends.loading import Loaded
from gcdm_fast.ops.backends.triton import launchers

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


def compile_instead_of_launching(function, grid):
    def compile_kernel(*arguments, **constants):
        kernel = function.run(*arguments, grid=grid, warmup=True, **constants)
        print(json.dumps({"kernel": kernel.name, "spilled_bytes": spilled_bytes(kernel)}))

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


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(TARGETS[sys.argv[1]]))
    triton.JITFunction.__getitem__ = compile_instead_of_launching
    backends._loaded["cpu"] = Loaded(launchers, "", ("cpu",))
    call_every_op((3, 1, 10), torch.float16, kind="mse", exit_weights=[1, 2, 3], reduction="none")
    call_every_op((8, 64, 1000), torch.bfloat16)
    call_every_op((2, 3, 21843), torch.float32)
