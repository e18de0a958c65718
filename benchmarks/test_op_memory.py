"""The ops' peak memory, beside what they must return and what plain PyTorch takes."""

import math

import pytest
import torch

from benchmarks.memory import peak_bytes
from benchmarks.op_cases import CASES

SHAPES = [(6, 64, 10), (10, 64, 100), (8, 256, 1000)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("op", CASES)
def test_peak_memory(measure, record, op, shape):
    case = CASES[op]
    calls = [case.call(f, shape, torch.float32) for f in (case.ours, case.plain_peer())]
    ours, plain = measure(lambda: [peak_bytes(call) for call in calls])
    rows = 4 * shape[0] * shape[1]
    whole = 4 * math.prod(shape)
    results = {"fuse": whole + rows, "fuse_backward": 2 * whole + rows, "decide": 4 * rows}
    beyond = ours - results.get(op, whole)
    record(
        "Peak memory, as a share of plain PyTorch's",
        f"{op} {shape}",
        100 * ours / plain,
        unit="%",
        at_most=25 if op.endswith("loss") else None,
        detail=f"{ours:,} bytes: the results and {beyond / rows:.1f} floats per exit and sample",
    )
