"""Shuffled and augmented batches that depend only on the seed, the epoch and the step."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gcdm_fast.data.augmentation import Augmentation, Pixels
from gcdm_fast.data.cache import CachedLoader, cached_if_small
from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.data.loader import ImageLoader, default_workers, read_ahead
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError

_MIRRORS, _ORDER, _AUGMENTATION = range(3)  # Independent streams of one seed.
# The largest class over the smallest. ImageNet's 1.8 is usually left as it is.
_UNEVEN = 2


class TrainingBatches:
    """One process's part of each batch, given `share = (its rank, the number of processes)`.

    All batches have the same size, so that none is a single image, which BatchNorm cannot take;
    the few images left over are different ones in each epoch.

    Args:
        balance: If the classes are uneven, draw each equally often.
        least_images: An epoch goes through fewer images several times, to show this many.

    Attributes:
        batch_size: Over all processes. It shrinks to the data, and to a multiple of the processes.
    """

    def __init__(
        self,
        images: LabelledImages,
        preprocessing: Preprocessing | None,
        augmentation: Augmentation,
        batch_size: int,
        *,
        balance: bool = False,
        least_images: int = 0,
        seed: int = 0,
        share: tuple[int, int] = (0, 1),
        device: torch.device | str = "cpu",
        workers: int | None = None,
    ) -> None:
        self.loader = ImageLoader(images, preprocessing, workers=workers, device=device)
        self.augmentation = augmentation
        self.seed = seed
        self.rank, self.processes = share
        self.workers = default_workers() if workers is None else workers
        self.labels = np.array(images.labels, dtype=np.int64)
        self.epoch_images = max(len(images), least_images)
        sizes = np.unique(self.labels, return_counts=True)[1]
        self.is_balancing = balance and bool(sizes.max() > _UNEVEN * sizes.min())
        self.batch_size = min(batch_size, len(images)) // self.processes * self.processes
        if self.batch_size < 2 * self.processes:
            raise InputError(
                f"a batch needs at least {2 * self.processes} images, two for each process; "
                f"got batch_size={batch_size} and {len(images)} training images"
            )
        if augmentation.shift >= min(size := self.loader.preprocessing.image_size):
            raise InputError(f"shift must be below the image size {size}, got {augmentation.shift}")

    def __len__(self) -> int:
        return self.epoch_images // self.batch_size

    def load(self) -> None:
        """Decode the images now if they are small, and are not cropped from their sources."""
        if self.augmentation.min_crop_area == 1:
            self.loader = cached_if_small(self.loader)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (images, labels) as `ImageLoader` does."""
        count, device = len(self.labels), self.loader.device
        order = self._order(np.random.default_rng([self.seed, _ORDER, epoch]))
        # Taking turns shows both sides in any two epochs, where coin tosses would often repeat one.
        mirrored = np.random.default_rng([self.seed, _MIRRORS]).integers(0, 2, count) == epoch % 2
        mirrored &= ~np.isin(self.labels, self.augmentation.unmirrored)

        def read(step: int) -> tuple[Tensor, Tensor]:
            start = step * self.batch_size
            rows = order[start + self.rank : start + self.batch_size : self.processes]
            random = np.random.default_rng([self.seed, _AUGMENTATION, epoch, step, self.rank])
            pixels = self.augmentation.apply(self._pixels(rows, random), mirrored[rows], random)
            return torch.from_numpy(pixels), torch.from_numpy(self.labels[rows])

        workers = 0 if isinstance(self.loader, CachedLoader) else self.workers
        for batch in read_ahead(read, range(first_step, len(self)), workers):
            if device.type == "cuda":
                # Pinned here, not by the workers, whose current device is always the first.
                pixels, labels = (part.pin_memory().to(device, non_blocking=True) for part in batch)
            else:
                pixels, labels = (part.to(device) for part in batch)
            yield self.loader.preprocessing.normalize(pixels.permute(0, 3, 1, 2)), labels

    def _order(self, random: np.random.Generator) -> np.ndarray:
        rows = random.permutation(len(self.labels))
        if not self.is_balancing and len(rows) == self.epoch_images:
            return rows
        groups = [rows]
        if self.is_balancing:
            rows = rows[np.argsort(self.labels[rows], kind="stable")]
            groups = np.split(rows, np.flatnonzero(np.diff(self.labels[rows])) + 1)
        each = -(-self.epoch_images // len(groups))
        return random.permutation(np.concatenate([np.resize(group, each) for group in groups]))

    def _pixels(self, rows: np.ndarray, random: np.random.Generator) -> Pixels:
        if isinstance(self.loader, CachedLoader):
            return self.loader.pixels.numpy().take(rows, axis=0)
        crop_box, resize = self.augmentation.crop_box, self.loader.preprocessing.pixels
        images = map(self.loader.dataset.read, rows)
        return np.stack([resize(image, crop_box(*image.size, random)) for image in images])


def derive_seed(*numbers: int) -> int:
    """One well-mixed seed for torch, from any non-negative integers."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])
