"""From checkpoints and data to a folder with the page and its numbers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from gcdm_fast import fields
from gcdm_fast.analysis.extra import require
from gcdm_fast.analysis.measuring import Progress, analyse_model
from gcdm_fast.analysis.results import Report, compare
from gcdm_fast.analysis.sources import Sources, open_unlabelled
from gcdm_fast.data import NAMED_DATA_SETS
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath, check_writable, write_atomically
from gcdm_fast.inference.loaders import Loader
from gcdm_fast.models import MultiExitModel, load_model
from gcdm_fast.ops.decision import SCORES, Score

PAGE, NUMBERS = "index.html", "report.json"

Checkpoints = StrPath | Sequence[StrPath] | Mapping[str, StrPath | MultiExitModel]


def write_report(
    checkpoints: Checkpoints,
    data: StrPath,
    out: StrPath,
    *,
    validation: StrPath | None = None,
    ood: StrPath | None = None,
    score: Score = "margin",
    overwrite: bool = False,
    root: StrPath | None = None,
    device: torch.device | str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    progress: Progress = lambda step, batches: batches,
) -> Report:
    """Analyse each checkpoint on the test images of `data`; write index.html and report.json.

    Args:
        checkpoints: Files, or a mapping from names to files or models. The first is the baseline.
        validation: A folder of class folders, to fit rules and thresholds on. By default the split
            that training recorded, or else `data/val` beside `data/test`, or else each half of
            the test images for the other.
        ood: A folder of out-of-distribution images, or a named data set. By default test images
            with their pixels shuffled.
        root: Where named data sets are kept.
        device: For checkpoint files; by default the GPU if there is one. A model runs where it is.
        progress: Takes a step's name and its batches, and returns the batches.
    """
    _check_output(Path(out), overwrite)
    fields.choice("score", score, SCORES)
    if not isinstance(checkpoints, Mapping):
        checkpoints = name_checkpoints(checkpoints)
    if not checkpoints:
        raise InputError("a report needs at least one checkpoint")
    device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    # Everything is opened first, so that a mistake does not wait for the models before it.
    models = {
        name: one if isinstance(one, MultiExitModel) else load_model(one, device=device)
        for name, one in checkpoints.items()
    }
    unknown = None if ood is None else open_unlabelled(ood, root)
    # A root that is only there for the other data set would make a folder an error.
    data_root = None if str(ood) in NAMED_DATA_SETS and str(data) not in NAMED_DATA_SETS else root
    sources = {}
    for name, model in models.items():
        try:
            sources[name] = Sources.open(model, data, validation, unknown, data_root)
        except InputError as error:
            raise InputError(f"for {name}: {error}") from error
    Path(out).mkdir(parents=True, exist_ok=True)

    def named_progress(name: str, step: str, batches: Loader) -> Loader:
        return progress(f"{name}: {step}", batches)

    analyses, notes = {}, {}
    for name, model in models.items():
        analyses[name], timing = analyse_model(
            model, sources[name], score, batch_size, workers, partial(named_progress, name)
        )
        notes[name] = asdict(sources[name].origins) | {"timing": timing}
    comparisons = compare(analyses, lambda a, b: sources[a].has_test_images_of(sources[b]))
    report = Report(analyses, comparisons, notes)
    save_report(report, out, overwrite=overwrite)
    return report


def save_report(report: Report, out: StrPath, *, overwrite: bool = False) -> None:
    """Write the self-contained `out/index.html` and `out/report.json`. Other files there stay."""
    folder = Path(out)
    _check_output(folder, overwrite)
    if not report.models:
        raise InputError("a report needs at least one model")
    from gcdm_fast.analysis.page import render_page

    page = render_page(report)
    write_atomically(folder / NUMBERS, report.to_json().encode() + b"\n")
    write_atomically(folder / PAGE, page.encode())


def name_checkpoints(paths: StrPath | Sequence[StrPath]) -> dict[str, Path]:
    """Name each file by the part of its path that the others do not share.

    So runs/a/best.safetensors and runs/b/best.safetensors are "a" and "b".
    """
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if len(files) <= 1:
        return {"/".join(file.parts[-2:]).lstrip("/"): file for file in files}
    parts = [Path(os.path.normpath(file.absolute())).parts for file in files]
    for index, file in enumerate(files):
        if parts[index] in parts[:index]:
            raise InputError(f"the checkpoint {file} is given twice")
    for end, others in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts)) > 1 and len({one[end] for one in parts}) == 1:
            parts = [one[others] for one in parts]
    return {"/".join(one): file for one, file in zip(parts, files, strict=True)}


def _check_output(folder: Path, overwrite: bool) -> None:
    require("the report", "matplotlib", "jinja2")
    for name in (PAGE, NUMBERS):
        check_writable(folder / name, overwrite)
