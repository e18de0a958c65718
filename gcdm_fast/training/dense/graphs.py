"""Replaying a trunk's thousands of small kernels as two CUDA graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.training.dense.trunk import Differentiate, Trunk

_WARM_UP_PASSES = 3
# NCCL's watchdog makes CUDA calls from its own thread, which would break a global capture.
_CAPTURE_MODE = "thread_local"


class GraphedTrunk:
    """A `Trunk` that is captured on its first batch. Each call overwrites the last one's results.

    The loss, the optimizer and communication stay outside, so the rate may change freely.
    """

    def __init__(self, trunk: Trunk) -> None:
        self.trunk = trunk
        self.parameters = trunk.parameters
        self.images: Tensor | None = None

    def __call__(self, images: Tensor) -> tuple[Sequence[Tensor], Differentiate]:
        if self.images is None:
            self.images = images.clone()
            with torch.cuda.device(images.device):
                self._capture(self.images)
        if images.shape != self.images.shape:
            raise InputError(f"the graph takes {self.images.shape}, got {images.shape}")
        self.images.copy_(images)
        self.forward_graph.replay()
        return [vector.detach() for vector in self.pooled], self._differentiate

    def _differentiate(self, grads: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self.pooled_grads, list(grads))
        self.backward_graph.replay()
        # Autograd adopts a tensor that nobody else holds, and would copy these themselves.
        return [grad.detach() for grad in self.parameter_grads]

    def _capture(self, images: Tensor) -> None:
        statistics = [buffer for norm in self.trunk.norms for buffer in norm.buffers()]
        before = [buffer.clone() for buffer in statistics]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):  # cuDNN and cuBLAS cannot set up during a capture.
                pooled, differentiate = self.trunk(images)
                differentiate(pooled)
        torch.cuda.current_stream().wait_stream(stream)
        torch._foreach_copy_(statistics, before)

        self.pooled_grads = [torch.zeros_like(vector) for vector in pooled]
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.graph(self.forward_graph, pool, stream, _CAPTURE_MODE):
            self.pooled, differentiate = self.trunk(images)
        with torch.cuda.graph(self.backward_graph, pool, stream, _CAPTURE_MODE):
            self.parameter_grads = differentiate(self.pooled_grads)
