"""Measures the tensor memory that a call needs."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import DEVICE, Call


def peak_bytes(call: Call) -> int:
    """The most that torch holds during the call, beyond what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))
