"""Batches of preprocessed images, in order."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.data.preprocessing import Preprocessing, known
from gcdm_fast.errors import InputError

_MAX_WORKERS, _MOST_DEFAULT_WORKERS = 256, 8
# Below this side, reading is mostly Python, which holds the GIL, so a second thread gains nothing.
_SMALLEST_THREADED_SIDE = 96


class ImageLoader:
    """An iterable of (float32 images `[B, channels, height, width]`, int64 labels `[B]`).

    Pixels stay uint8 until they are batched and on `device`. Images are channels-last.

    Args:
        batch_size: By default, what suits the device and the image size.
        workers: Threads that decode ahead; 0 decodes in the caller's. By default, torch's thread
            count (at most 8), or 1 for small images.
    """

    def __init__(
        self,
        dataset: LabelledImages,
        preprocessing: Preprocessing | None,
        *,
        batch_size: int | None = None,
        workers: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.dataset = dataset
        self.preprocessing = known(preprocessing)
        self.device = torch.device(device)
        self.batch_size, self.workers = batch_size_and_workers(
            self.preprocessing, self.device, batch_size, workers
        )

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, labels in self.raw_batches():
            yield self.preprocessing.normalize(pixels.to(self.device)), labels.to(self.device)

    def raw_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The batches as uint8 on the CPU, not yet normalised."""
        return read_ahead(self._read, range(len(self)), self.workers)

    def _read(self, batch: int) -> tuple[Tensor, Tensor]:
        rows = slice(batch * self.batch_size, (batch + 1) * self.batch_size)
        images = map(self.dataset.read, range(len(self.dataset))[rows])
        pixels = np.stack([self.preprocessing.pixels(image) for image in images])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(
            self.dataset.labels[rows], device="cpu"
        )


def batch_size_and_workers(
    preprocessing: Preprocessing, device: torch.device, batch_size: int | None, workers: int | None
) -> tuple[int, int]:
    """Check the two, and fill in their defaults."""
    if batch_size is None:
        batch_size = _default_batch_size(preprocessing, device)
    if workers is None:
        threaded = max(preprocessing.image_size) >= _SMALLEST_THREADED_SIDE
        workers = min(_MOST_DEFAULT_WORKERS, torch.get_num_threads()) if threaded else 1
    if not 0 <= workers <= _MAX_WORKERS:
        raise InputError(f"workers must be from 0 to {_MAX_WORKERS}, got {workers!r}")
    return fields.integer("batch_size", batch_size, 1_000_000), workers


def default_workers() -> int:
    """For training. Not torch's thread count, which torchrun sets to 1."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(_MOST_DEFAULT_WORKERS, cores))


def read_ahead[Key, Batch](
    read: Callable[[Key], Batch], keys: Iterable[Key], workers: int
) -> Iterator[Batch]:
    """`map(read, keys)`, with `workers` threads working ahead of the caller."""
    if not workers:
        yield from map(read, keys)
        return
    # Pillow decodes and resizes without the GIL, so threads need no fork or shared memory.
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _default_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    """A CPU is fastest while the features fit its cache; an accelerator needs more to stay busy."""
    pixels_per_batch = 2**18 if device.type == "cpu" else 2**22
    return min(max(pixels_per_batch // math.prod(preprocessing.image_size), 8), 1024)
