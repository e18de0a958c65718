"""Capturing CUDA graphs so that neither a failure nor another graph can harm them."""

import ctypes
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

# Torch allows a process one capture at a time.
_LOCK = threading.Lock()
# NCCL's watchdog makes CUDA calls from its own thread, which would break a global capture.
_MODE = "thread_local"
_NON_BLOCKING = 1


class GraphFamily:
    """Graphs on the current device that share their memory, and so must not run at once."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), _unused_stream()

    def capture[Result](self, call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """The graph, and the result that each replay fills again.

        The call must have run before, since a capture cannot load kernels or choose algorithms.
        """
        graph = torch.cuda.CUDAGraph()
        with _LOCK, _without_collection():
            torch.cuda.current_stream().synchronize()
            torch.cuda.empty_cache()  # The graph's pool cannot take from the cache.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, _MODE)
                try:
                    result = call()
                    graph.capture_end()
                except BaseException:
                    self._abandon(graph)
                    raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Torch would leave the allocator and the random generator as if still capturing."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with suppress(RuntimeError):
                graph.capture_end()
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            self._pool, empty = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
            with torch.cuda.stream(_unused_stream()):
                empty.capture_begin(capture_error_mode=_MODE)
                empty.capture_end()


def _unused_stream() -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream, which torch may free under a graph that uses it.

    On a stream that has none yet, it is made in the graph's own memory. Torch's streams are reused.
    """
    if torch.version.hip:
        return torch.cuda.Stream()
    torch.cuda.current_stream().synchronize()  # which gives this thread the device's context
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"CUDA could not make a stream (error {status})")
    return torch.cuda.ExternalStream(handle.value)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
