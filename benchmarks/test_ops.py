"""Each op through its public function, against the fastest of plain and compiled PyTorch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gcdm_fast as gf
from benchmarks.op_cases import (
    ALL_CASES,
    BACKENDS,
    CASES,
    GRID,
    LARGEST_GPU_SHAPES,
    OFF_GRID,
    OTHER_CASES,
    SMALL_AND_LARGE,
    OpCase,
)
from benchmarks.scoreboard import duration
from benchmarks.timing import DEVICE, ON_GPU, graphed

DTYPES = ["float32", "bfloat16"]
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def shape_id(shape):
    return "x".join(map(str, shape))


@pytest.fixture(scope="module", autouse=True)
def compile_ahead(request):
    """So that shards do all their compiling side by side, before the first is timed."""
    for item in request.session.items:
        if item.module is request.module and "op" in (chosen := item.callspec.params):
            dtype = getattr(torch, chosen.get("dtype", "float32"))
            ALL_CASES[chosen["op"]].compile_for(chosen["shape"], dtype)
            torch.cuda.empty_cache()
    yield
    torch.cuda.empty_cache()


def compare(race, record, title, case, shape, dtype, peers, mean_target=None):
    ours = {b: partial(case.ours, backend=b) for b in BACKENDS}
    calls = {name: case.call(f, shape, getattr(torch, dtype)) for name, f in (ours | peers).items()}
    # Reading the logits and writing as much again: about the least that an op could take.
    logits = torch.zeros(shape[case.form == "step" :], dtype=getattr(torch, dtype), device=DEVICE)
    calls["copy"] = partial(torch.empty_like(logits).copy_, logits)
    modes = {"": calls}
    if ON_GPU:
        # With one small call to a graph, only the replay's own cost would show.
        repeats = 20 if math.prod(shape) < 10**7 else 1
        graphs = {name: graphed(call, repeats) for name, call in calls.items()}
        modes[", in a CUDA graph"] = graphs
    times = race({(mode, name): call for mode in modes for name, call in modes[mode].items()})
    for mode in modes:
        calls_per_turn = repeats if mode else 1
        fastest = min(times[mode, name] for name in peers)
        for backend in BACKENDS:
            shown = {"ours": backend} | {name: name for name in [*peers, "copy"]}
            record(
                f"{title}, {backend}{mode}" if ON_GPU else title,
                f"{shape} {dtype}",
                fastest / times[mode, backend],
                at_least=1 if ON_GPU else 3,
                mean_at_least=mean_target and (2 if ON_GPU else mean_target),
                figures={"µs": 1e6 * times[mode, backend] / calls_per_turn},
                detail=", ".join(
                    f"{k} {duration(times[mode, v] / calls_per_turn)}" for k, v in shown.items()
                ),
            )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", GRID, ids=shape_id)
@pytest.mark.parametrize("op", CASES)
def test_grid(race, record, op, shape, dtype):
    case = CASES[op]
    compare(race, record, op, case, shape, dtype, case.peers(), case.mean_target)


@pytest.mark.parametrize("shape", OFF_GRID, ids=shape_id)
@pytest.mark.parametrize("op", CASES)
def test_untuned_shapes(race, record, op, shape):
    case = CASES[op]
    compare(race, record, f"{op}, off the grid", case, shape, "float32", case.peers())


@pytest.mark.parametrize("shape", SMALL_AND_LARGE, ids=shape_id)
@pytest.mark.parametrize("op", OTHER_CASES)
def test_other_interfaces(race, record, op, shape):
    case = OTHER_CASES[op]
    compare(race, record, op, case, shape, "float32", case.peers())


@pytest.mark.parametrize(("shape", "dtype"), [(SMALL_AND_LARGE[1], "float16")], ids=["float16"])
@pytest.mark.parametrize("op", CASES)
def test_large_half_batch(race, record, op, shape, dtype):
    case = CASES[op]
    compare(race, record, f"{op}, off the grid", case, shape, dtype, case.peers())


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", GRID, ids=shape_id)
def test_against_liger(race, record, shape, dtype):
    liger = pytest.importorskip("liger_kernel.transformers.jsd")
    divergence = liger.LigerJSD(beta=0.5)

    def peer(logits):
        exits, _, classes = logits.shape
        evidence = F.softplus(logits.float())
        total = 0
        for temperature in (0.5, 1.0):
            log_p = (evidence / temperature).log_softmax(-1)
            teacher = log_p[-1].detach().repeat(exits - 1, 1)
            total = total + divergence(log_p[:-1].reshape(-1, classes), teacher)
        return total * (exits - 1) / 2

    case = OpCase(partial(gf.js_loss, detach_teacher=True), peer, 2, backward=True)
    # Liger waits for the device, so it cannot be captured in a graph.
    calls = {
        b: case.call(partial(case.ours, backend=b), shape, getattr(torch, dtype)) for b in BACKENDS
    }
    times = race(calls | {"liger": case.call(peer, shape, getattr(torch, dtype))})
    for backend in BACKENDS:
        ratio = times["liger"] / times[backend]
        record(f"js_loss against Liger, {backend}", f"{shape} {dtype}", ratio, at_least=2)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", LARGEST_GPU_SHAPES, ids=shape_id)
def test_bandwidth(race, record, shape, dtype):
    source = torch.randn(shape, device=DEVICE)
    logits, copy = source.to(getattr(torch, dtype)), torch.empty_like(source)
    calls = {backend: partial(gf.fuse, logits, backend=backend) for backend in BACKENDS}
    times = race(calls | {"copy": partial(copy.copy_, source)})
    copy_rate = 2 * source.nbytes / times["copy"]
    for backend in BACKENDS:
        rate = (logits.nbytes + source.nbytes) / times[backend]
        record(
            f"fuse, share of copy bandwidth, {backend}",
            f"{shape} {dtype}",
            100 * rate / copy_rate,
            unit="%",
            at_least=80,
            detail=f"{rate / 1e9:.0f} of {copy_rate / 1e9:.0f} GB/s",
        )
