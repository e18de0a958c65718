"""Arguments and options that commands share, and what they resolve to."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gcdm_fast.errors import InputError

if TYPE_CHECKING:
    import torch

    from gcdm_fast.exits import ExitPolicy
    from gcdm_fast.inference import EarlyExit
    from gcdm_fast.models import MultiExitModel

Checkpoint = Annotated[
    Path, typer.Argument(help="A .safetensors checkpoint, or the authors' .pth.tar.")
]
Data = Annotated[
    str,
    typer.Argument(
        help="cifar10, cifar100, fashion-mnist, a CSV table of files and labels, or a folder of "
        "class folders, which may be split into train and test or val."
    ),
]
Root = Annotated[
    Path | None,
    typer.Option(
        help="Where a named data set is kept, or downloaded to.", show_default="~/.cache/gcdm_fast"
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what --out holds.")]
Device = Annotated[
    str | None,
    typer.Option(help="Such as cpu or cuda:1.", show_default="the GPU if there is one"),
]
BatchSize = Annotated[
    int | None, typer.Option(help="Images at a time.", show_default="by device and image size")
]
Workers = Annotated[
    int | None, typer.Option(help="Threads that decode images.", show_default="by image size")
]
Classes = Annotated[
    Path | None,
    typer.Option(help="A file of class names, one on each line in label order."),
]
Policy = Annotated[
    Path | None,
    typer.Option(help="An exit policy from `calibrate`.", show_default="the checkpoint's, if any"),
]
Runtime = Annotated[
    str, typer.Option(help="auto, native, onnxruntime, openvino, compiled or torch.")
]
Precision = Annotated[
    str | None,
    typer.Option(help="float32, bfloat16, float16 or int8.", show_default="the policy's"),
]
Score = Annotated[str, typer.Option(help="The confidence to leave by: margin or softmax.")]
Mean = Annotated[
    str | None, typer.Option(help="Channel means, such as 0.5,0.5,0.5, in place of the model's.")
]
Std = Annotated[str | None, typer.Option(help="Channel standard deviations, to go with --mean.")]


def resolve_device(name: str | None) -> "torch.device":
    import torch

    from gcdm_fast.devices import preferred_device

    if name is None:
        return preferred_device()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device {name} is not a device; try cpu or cuda") from error
    if device.type != "cpu" and not (
        accelerator
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise InputError(f"--device {name} is not available on this machine")
    return device


def open_model(
    checkpoint: Path,
    device: "torch.device",
    classes: Path | None,
    mean: str | None,
    std: str | None,
) -> "MultiExitModel":
    """Load a model, and complete or correct what its checkpoint says with the options."""
    from dataclasses import replace

    from gcdm_fast.data import read_class_names
    from gcdm_fast.models import load_model
    from gcdm_fast.models.presets import neutral_preprocessing

    if (mean is None) != (std is None):
        raise InputError("--mean and --std must be given together")
    model = load_model(checkpoint, device=device)
    if classes is not None:
        model.class_names = read_class_names(classes)
    if mean is not None and std is not None:
        model.preprocessing = replace(
            model.preprocessing or neutral_preprocessing(model),
            mean=numbers("--mean", mean),
            std=numbers("--std", std),
        )
    if model.preprocessing is None:
        raise InputError(
            f"{checkpoint} does not say how its images were normalised; give --mean and --std"
        )
    return model


def open_engine(
    model: "MultiExitModel", policy: Path | None, runtime: Any, precision: Any
) -> "EarlyExit":
    from gcdm_fast.inference import EarlyExit

    return EarlyExit(model, open_policy(model, policy), runtime=runtime, precision=precision)


def open_policy(model: "MultiExitModel", policy: Path | None) -> "ExitPolicy | None":
    """That file's, or else the one that `accelerate` saved with the model."""
    from gcdm_fast.exits.policy import load_policy, stored_policy

    return load_policy(policy) if policy else stored_policy(model)


def numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError as error:
        raise InputError(f"{option} must be numbers between commas, got {text!r}") from error
