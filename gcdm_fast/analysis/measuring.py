"""Running a model for a report: its logits on each set of images, and the time to each exit."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gcdm_fast.analysis.complete import Analysis, analyse
from gcdm_fast.analysis.sources import Sources
from gcdm_fast.data import ImageLoader, LabelledImages
from gcdm_fast.errors import InputError
from gcdm_fast.inference import EarlyExit
from gcdm_fast.inference.loaders import Loader, labelled_logits
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.models import MultiExitModel, count_macs
from gcdm_fast.ops.decision import Score

# Wraps the batches of a step that it is told the name of, as a progress bar would.
Progress = Callable[[str, Loader], Loader]

_TIMING_ROUNDS = 5


def analyse_model(
    model: MultiExitModel,
    sources: Sources,
    score: Score,
    batch_size: int | None,
    workers: int | None,
    progress: Progress,
) -> tuple[Analysis, str]:
    """The analysis, and in words how the times were taken."""
    runtimes = Runtimes(model)

    def loader(images: LabelledImages) -> ImageLoader:
        options = {"batch_size": batch_size, "workers": workers}
        return ImageLoader(images, model.preprocessing, device=runtimes.device, **options)

    def labelled(step: str, images: LabelledImages) -> tuple[Tensor, Tensor]:
        return _gather(runtimes, progress(step, loader(images)), len(images))

    test = labelled("test", sources.test)
    validation = labelled("validation", sources.validation) if sources.validation else None
    unknown = _unlabelled(progress("out of distribution", loader(sources.ood)), sources.shuffle_ood)
    ood_logits, _ = _gather(runtimes, unknown, len(sources.ood))
    batch, _ = next(iter(loader(sources.test)))
    engine = EarlyExit(model)
    analysis = analyse(
        *test,
        validation=validation,
        ood_logits=ood_logits,
        macs=count_macs(model),
        seconds=time_exits(engine, batch),
        class_names=model.class_names or sources.test.class_names,
        score=score,
    )
    threads = f", threads: {torch.get_num_threads()}" if engine.device.type == "cpu" else ""
    return analysis, f"{engine.device}, {engine.runtime} runtime, batch {len(batch)}{threads}"


def time_exits(engine: EarlyExit, images: Tensor) -> list[float]:
    """Seconds per image up to each exit, for one batch: the median of a few runs, taken in turn.

    The engine should have no policy, so that no image leaves early.
    """

    def run(last_exit: int) -> float:
        start = time.perf_counter()
        # Reading the answer waits for a GPU.
        engine(images, last_exit=last_exit).label.cpu()
        return (time.perf_counter() - start) / len(images)

    if not len(images):
        raise InputError("timing needs at least one image")
    rounds = [list(map(run, range(engine.model.num_exits))) for _ in range(1 + _TIMING_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _gather(runtimes: Runtimes, batches: Loader, count: int) -> tuple[Tensor, Tensor]:
    """On the CPU, whose memory is the larger, and in place, since joining would hold them twice."""
    model = runtimes.model
    logits = torch.empty(model.num_exits, count, model.num_classes, dtype=torch.float32)
    labels = torch.empty(count, dtype=torch.int64)
    done = 0
    for batch_logits, batch_labels in labelled_logits(runtimes, batches):
        rows = slice(done, done := done + len(batch_labels))
        logits[:, rows], labels[rows] = batch_logits, batch_labels
    return logits, labels


def _unlabelled(batches: Loader, shuffle: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for images, labels in batches:
        if shuffle:
            pixels = images.flatten(2)
            order = torch.randperm(pixels.shape[2], generator=torch.Generator().manual_seed(0))
            images = pixels[..., order.to(images.device)].reshape(images.shape)
        yield images, torch.zeros_like(labels)
