"""Naming a torchvision or timm network, so that a checkpoint can rebuild it without its code."""

import inspect
import json
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from gcdm_fast.errors import InputError
from gcdm_fast.models.changes import Changes, describe_changes, is_plain

# With these, a checkpoint could make the libraries download or open files.
_LOADING_OPTIONS = ("pretrained", "weights", "checkpoint", "cache_dir")
# Arguments of torchvision's networks that they keep, and that their weights decide.
_KEPT_OPTIONS = ("image_size", "transform_input", "aux_logits")


class Identity(NamedTuple):
    """`create_backbone(name, options)` with `changes` applied is the very same network."""

    name: str
    options: dict[str, Any]
    changes: Changes


def check_options(options: object) -> None:
    if not isinstance(options, dict):
        raise InputError(f"backbone_options must be a dict, got {options!r}")
    for name, value in options.items():
        if str(name).startswith(_LOADING_OPTIONS) or not is_plain(value):
            raise InputError(
                "backbone_options must describe the architecture in plain values, "
                f"got {name}={value!r}"
            )


def create_backbone(name: str, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
    """Make "torchvision/<name>" or "timm/<name>". Only `pretrained` weights are downloaded.

    They are the library's default ones, or those named after a dot: "timm/resnet18.a1_in1k".
    """
    library, _, architecture = name.partition("/")
    if pretrained:
        architecture, _, tag = architecture.partition(".")
        by_timm = {"pretrained": True, "pretrained_cfg": tag or None}
        options = {**options, **(by_timm if library == "timm" else {"weights": tag or "DEFAULT"})}
    if library == "torchvision":
        from torchvision import models

        known, create = architecture in models.list_models(models), models.get_model
    elif library == "timm":
        try:
            import timm
        except ImportError as error:
            raise InputError(f"the backbone {name} needs timm: pip install timm") from error
        known, create = architecture in timm.list_models(), timm.create_model
    else:
        known = False
    if not known:
        raise InputError(f"the backbone {name!r} is not in the installed torchvision or timm")
    try:
        if torch.get_default_device().type != "meta":
            backbone: nn.Module = create(architecture, **options)
        else:
            # Some networks work out their widths with tensors, which must then have values.
            with torch.device("cpu"), _weights_on_meta():
                backbone = create(architecture, **options).to("meta")
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(f"cannot make {name} with the options {options}: {error}") from error
    return backbone


def identify_backbone(
    backbone: nn.Module, input_shape: tuple[int, int, int], options: Mapping[str, Any]
) -> Identity | None:
    """Find the stock network that needs the fewest changes to become this one."""
    found = []
    for name, inferred in _candidates(backbone, input_shape):
        arguments = {**inferred, **options}
        # A candidate that refuses the options, or the meta device, is just not the answer.
        with suppress(ValueError, RuntimeError), warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            stock = create_backbone(name, arguments)
            found.append(Identity(name, arguments, describe_changes(stock, backbone)))
            if not found[-1].changes:
                break
    return min(found, key=lambda identity: len(json.dumps(identity.changes)), default=None)


def input_channels(backbone: nn.Module) -> int:
    counts = [m.in_channels for m in backbone.modules() if isinstance(m, nn.Conv2d)]
    # An exported program has only the weights.
    return (counts or [p.shape[1] for p in backbone.parameters() if p.ndim == 4] or [3])[0]


def timm_settings(backbone: nn.Module) -> Mapping[str, Any]:
    return getattr(backbone, "pretrained_cfg", {})


def _weights_on_meta() -> RemovableHandle:
    """For a `with` block, in this thread only."""
    owner = threading.get_ident()

    def move(_: nn.Module, __: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        if weight is None or weight.is_meta or threading.get_ident() != owner:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    return register_module_parameter_registration_hook(move)  # type: ignore[arg-type]


def _candidates(
    backbone: nn.Module, input_shape: tuple[int, int, int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    channels, height, width = input_shape
    linears = [m.out_features for m in backbone.modules() if isinstance(m, nn.Linear)]
    stated = getattr(backbone, "num_classes", None)
    if architecture := timm_settings(backbone).get("architecture"):
        kinds: list[dict[str, Any]] = [
            {"num_classes": count} for count in dict.fromkeys([*linears[-1:], stated or 0, 0])
        ]
        if hasattr(backbone, "feature_info") and stated is None:
            kinds = [{"features_only": True}]
        for kind in kinds:
            options = kind | {"in_chans": channels}
            yield f"timm/{architecture}", options
            yield f"timm/{architecture}", options | {"img_size": [height, width]}
    elif type(backbone).__module__.startswith("torchvision.models."):
        from torchvision import models

        options = {"num_classes": linears[-1] if linears else stated or 1000}
        options |= {key: getattr(backbone, key) for key in _KEPT_OPTIONS if hasattr(backbone, key)}
        if "init_weights" in inspect.signature(type(backbone)).parameters:
            options["init_weights"] = False
        # A torchvision network does not remember its name, so try those from the same file.
        for name in models.list_models(models):
            if models.get_model_builder(name).__module__ == type(backbone).__module__:
                yield f"torchvision/{name}", options
