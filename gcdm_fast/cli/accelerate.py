"""The `accelerate` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from gcdm_fast.cli import options
from gcdm_fast.errors import InputError, printable
from gcdm_fast.files import check_writable


def accelerate(
    network: Annotated[
        str,
        typer.Argument(
            help="torchvision/NAME, timm/NAME or transformers/NAME_OR_FOLDER; one of our "
            "checkpoints; or a .pt2 file from torch.export."
        ),
    ],
    data: Annotated[
        Path,
        typer.Argument(help="A folder of images, with or without class folders, or a CSV table."),
    ],
    out: Annotated[Path, typer.Option(help="The checkpoint to write, with its policy inside.")],
    weights: Annotated[
        Path | None,
        typer.Option(
            help="Your own weights for a named network.", show_default="its published ones"
        ),
    ] = None,
    held_out: Annotated[
        Path | None,
        typer.Option(
            help="Images new to the network, to test the promise.",
            show_default="DATA's validation split, or a part of DATA",
        ),
    ] = None,
    max_accuracy_drop: Annotated[
        float | None, typer.Option(help="Top-1 that may be lost: 0.01 is a point.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(help="The share that must get the network's answer.", show_default="0.98"),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="Mean MACs, as a share of the network's.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="That the promise holds on new images.")] = 0.95,
    rule: Annotated[str, typer.Option(help="fused, alone, fitted or auto.")] = "auto",
    precision: Annotated[str, typer.Option(help="float32, bfloat16, int8 or auto.")] = "auto",
    image_size: Annotated[
        int | None, typer.Option(help="The side that it takes.", show_default="its weights'")
    ] = None,
    crop_fraction: Annotated[
        float | None,
        typer.Option(help="The share of a resized side that is kept.", show_default="its weights'"),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    classes: options.Classes = None,
    batch_size: Annotated[int | None, typer.Option(help="The one to be fast at.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = None,
    workers: options.Workers = None,
) -> None:
    """Make a trained classifier faster, with a promise about its answers."""
    if (mean is None) != (std is None):
        raise InputError("--mean and --std must be given together")
    check_writable(out, overwrite)
    for folder in filter(None, (data, held_out)):
        if not folder.exists():
            raise InputError(f"{folder} is not a folder or a table")
    if any(
        path and out.exists() and path.exists() and out.samefile(path)
        for path in (weights, Path(network))
    ):
        raise InputError(f"{out} is the network itself; choose another --out")
    from gcdm_fast.acceleration import accelerate
    from gcdm_fast.acceleration.folders import open_images
    from gcdm_fast.acceleration.opening import open_network
    from gcdm_fast.acceleration.request import Request
    from gcdm_fast.data import read_class_names

    choices: dict[str, Any] = {"confidence": confidence, "rule": rule, "precision": precision}
    request = Request(
        max_accuracy_drop=max_accuracy_drop, min_agreement=min_agreement, budget=budget, **choices
    )
    changes: dict[str, Any] = {"image_size": image_size, "crop_fraction": crop_fraction}
    if mean is not None and std is not None:
        changes |= {"mean": options.numbers("--mean", mean), "std": options.numbers("--std", std)}
    opened = open_network(network, weights, {k: v for k, v in changes.items() if v is not None})
    if classes is not None:
        opened = opened._replace(class_names=read_class_names(classes))
    images, tested, names = open_images(opened, data, held_out, request, workers)
    fast = accelerate(
        opened.network.to(options.resolve_device(device)),
        images,
        held_out=tested,
        **asdict(request),
        batch_size=batch_size,
        preprocessing=opened.preprocessing,
        class_names=names,
        summarise=False,
    )
    fast.save(out)
    if as_json:
        typer.echo(json.dumps(asdict(fast.summary) | {"speed_up": fast.summary.speed_up}))
        return
    typer.echo(f"{fast.summary}\nWrote {printable(str(out))}")
    if not fast.model.config.is_buildable:
        typer.echo("It holds no code, so open it in Python: gf.load_accelerated(path, network)")
