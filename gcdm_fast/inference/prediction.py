"""Classifies image files, however many, in constant memory."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gcdm_fast.data import Preprocessing, find_images, read_image
from gcdm_fast.data.listing import warn_of_unread
from gcdm_fast.data.loader import batch_size_and_workers, read_ahead
from gcdm_fast.data.preprocessing import known
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath
from gcdm_fast.inference.engine import EarlyExit


class FilePrediction(NamedTuple):
    """An answer, with the exit counted from 0; or else the `error` that kept the file from one."""

    path: str
    label: int | None = None
    class_name: str | None = None
    confidence: float | None = None
    uncertainty: float | None = None
    exit: int | None = None
    error: str | None = None


def predict_files(
    engine: EarlyExit,
    paths: StrPath | Iterable[StrPath],
    *,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[FilePrediction]:
    """One result for each file, and for each image in each folder, in order."""
    preprocessing = known(engine.model.preprocessing)
    if engine.policy:
        engine.policy.check_preprocessing(preprocessing)
    batch_size, workers = batch_size_and_workers(preprocessing, engine.device, batch_size, workers)
    files = _files([paths] if isinstance(paths, str | os.PathLike) else paths)
    batches = iter(lambda: list(islice(files, batch_size)), [])
    read = read_ahead(
        lambda batch: [_read(*file, preprocessing) for file in batch], batches, workers
    )
    return (result for batch in read for result in _classify(engine, preprocessing, batch))


def _files(paths: Iterable[StrPath]) -> Iterator[tuple[str, str | None]]:
    """Each path to read, or a folder with what is wrong with it."""
    for path in (os.fspath(given) for given in paths):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a bad path)
            yield path, None
            continue
        problems: list[OSError] = []
        unread: list[str] = []
        is_empty = True
        for file in find_images(path, problems.append, unread=unread):
            is_empty = False
            yield file, None
        warn_of_unread(unread)
        for problem in problems:
            yield problem.filename, f"cannot read the folder {problem.filename}: {problem.strerror}"
        if is_empty and not problems:
            yield path, f"the folder {path} holds no images"


def _read(
    path: str, problem: str | None, preprocessing: Preprocessing
) -> tuple[str, NDArray[np.uint8] | str]:
    try:
        return path, problem or preprocessing.pixels(read_image(path))
    except InputError as error:
        return path, str(error)


def _classify(
    engine: EarlyExit,
    preprocessing: Preprocessing,
    batch: list[tuple[str, NDArray[np.uint8] | str]],
) -> Iterator[FilePrediction]:
    answers: Iterator[tuple[int, float, float, int]] = iter(())
    if readable := [pixels for _, pixels in batch if not isinstance(pixels, str)]:
        images = torch.from_numpy(np.stack(readable)).permute(0, 3, 1, 2).to(engine.device)
        result = engine(preprocessing.normalize(images))
        answers = zip(*(field.tolist() for field in result), strict=True)
    names = engine.model.class_names
    for path, pixels in batch:
        if isinstance(pixels, str):
            yield FilePrediction(path, error=pixels)
            continue
        label, confidence, uncertainty, exit_index = next(answers)
        if math.isnan(confidence):
            yield FilePrediction(path, error=f"the model's logits for {path} are not finite")
        else:
            name = names[label] if names else str(label)
            yield FilePrediction(path, label, name, confidence, uncertainty, exit_index)
