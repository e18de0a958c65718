"""The interpreter accepts kernels that the compiler does not, so they are compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_fits_its_registers(target):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.ops.compile_triton", target],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    builds = [json.loads(line) for line in output.splitlines()]
    passes = {
        f"{op}{step}_kernel" for op in ("opinion", "fuse", "loss") for step in ("", "_backward")
    }
    networks = ["steps", "leave", "convolve", "weight_gradient", "moments", "activate", "backward"]
    networks += ["pack", "add_parts", "resize"]
    others = {f"{name}_kernel" for name in ["total", *networks * target.startswith("sm")]}
    assert {build["kernel"] for build in builds} == passes | others
    # What the smallest GPUs from Ampere on allow a block.
    assert max(build["shared_bytes"] for build in builds) <= 99 * 1024
    # ptxas may spill a few registers by choice, to fit one more block on a multiprocessor.
    assert [build for build in builds if build["spilled_bytes"] > 64] == []
