"""Where each exit, and the fused decision, looks in an image: the paper's Figure 7."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast.analysis.extra import require
from gcdm_fast.errors import InputError
from gcdm_fast.inference.copies import frozen_copy
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.staged import Stage
from gcdm_fast.ops import fuse


@dataclass(frozen=True)
class View:
    """One decision: an exit's own, or with `exit` None that of all the exits fused.

    Attributes:
        label: The class explained.
        probability: Its softmax: of the exit's logits, or of the fused evidence.
        grad_cam: `[height, width]`, from 0 to 1. All 0 if nothing speaks for the class.
        guided_grad_cam: `[channels, height, width]`, from -1 to 1.
    """

    exit: int | None
    label: int
    class_name: str
    probability: float
    grad_cam: Tensor
    guided_grad_cam: Tensor


@dataclass(frozen=True)
class Explanation:
    """The `picture` that the model saw, `[channels, height, width]` from 0 to 1, and its views."""

    picture: Tensor
    exits: list[View]
    fused: View

    def as_json(self) -> dict[str, Any]:
        def describe(view: View) -> dict[str, Any]:
            return {k: value for k, value in vars(view).items() if not isinstance(value, Tensor)}

        return {"exits": [describe(view) for view in self.exits], "fused": describe(self.fused)}


def explain(model: MultiExitModel, image: Tensor, target: int | str | None = None) -> Explanation:
    """Grad-CAM and Guided Grad-CAM for one preprocessed image, `[channels, height, width]`.

    Each decision's own answer is explained, unless `target` gives a label or a class name. An
    exit's map is of the feature that its head reads. The fused map sums those of all the exits,
    with the gradient of the fused evidence taken through `fuse`. The model is left as it was.
    """
    require("Grad-CAM", "captum")
    if not isinstance(image, Tensor) or image.ndim != 3:
        raise InputError(
            "image must be one [channels, height, width], as model.preprocessing gives"
        )
    with torch.inference_mode(False), torch.enable_grad():
        network = _Decisions(model)
        model.check_images(image[None])
        images = image.detach().to(next(network.parameters()))[None].clone().requires_grad_()
        scores = network(images)[0]
        if not scores.softmax(-1).isfinite().all():
            raise InputError("the model's logits for this image are not finite")
        labels = scores.argmax(-1).tolist()
        if target is not None:
            labels = [_label_of(model, target)] * len(labels)
        chosen = [*range(model.num_exits), None]
        cams = [
            _grad_cam(row[label], network.taps if i is None else [network.taps[i]], image.shape[1:])
            for i, row, label in zip(chosen, scores, labels, strict=True)
        ]
        views = []
        for row, (index, label, cam) in enumerate(zip(chosen, labels, cams, strict=True)):
            name = model.class_names[label] if model.class_names else str(label)
            probability = float(scores[row].detach().softmax(-1)[label])
            guided = _guided_gradient(network, images, (row, label)) * cam
            views.append(View(index, label, name, probability, _scaled(cam), _scaled(guided)))
    return Explanation(_picture(model, image), views[:-1], views[-1])


class _Tap(nn.Module):
    """A head's pooling, which keeps its input apart from the same tensor in later stages."""

    def __init__(self, pool: nn.Module, layout_is_known: bool) -> None:
        super().__init__()
        self.pool, self.layout_is_known = pool, layout_is_known

    def forward(self, feature: Tensor) -> Tensor:
        self.feature = feature.clone()
        pooled: Tensor = self.pool(self.feature.clone())
        keeps_last_axis = feature.shape[-1] == pooled.shape[-1] != feature.shape[1]
        self.channels_last = keeps_last_axis and not self.layout_is_known
        return pooled

    def as_map(self, values: Tensor, size: Sequence[int]) -> Tensor:
        """The feature or its gradient as `[1, channels, rows, columns]`."""
        if values.ndim == 4:
            return values.movedim(-1, 1) if self.channels_last else values
        if values.ndim != 3:
            raise InputError(
                f"Grad-CAM needs a feature map or tokens, but an exit reads {list(values.shape)}"
            )
        # Patches lie on a grid of the image's shape, after any class tokens.
        tokens = values.shape[1]
        rows = min(max(math.isqrt(tokens * size[0] // size[1]), 1), tokens)
        columns = min(max(round(rows * size[1] / size[0]), 1), tokens // rows)
        return values[:, -rows * columns :].mT.reshape(1, -1, rows, columns)


class _Decisions(nn.Module):
    """A copy of a model that gives `[B, C + 1, K]`: each exit's logits, then the fused evidence."""

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__()
        self.model = frozen_copy(model).float()
        self.taps = []
        for stage in self.model.stages:
            head = cast(Stage, stage).head
            head.pool = _Tap(head.pool, not isinstance(model.config, AttachedConfig))
            self.taps.append(head.pool)
        for module in self.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = False  # Backward hooks forbid it.

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        return torch.cat([logits, fuse(logits).evidence[-1:]]).transpose(0, 1)


def _grad_cam(score: Tensor, taps: Sequence[_Tap], size: Sequence[int]) -> Tensor:
    """Not captum's, which takes one layer at a time and only with its channels first."""
    gradients = torch.autograd.grad(score, [tap.feature for tap in taps], retain_graph=True)
    maps = []
    for tap, gradient in zip(taps, gradients, strict=True):
        # A sum, not a mean, so that maps of different sizes add up in proportion to their effect.
        weights = tap.as_map(gradient, size).sum((2, 3), keepdim=True)
        coarse = (weights * tap.as_map(tap.feature.detach(), size)).sum(1, keepdim=True)
        maps.append(functional.interpolate(coarse, tuple(size), mode="bilinear")[0, 0])
    return torch.stack(maps).sum(0).relu()


def _guided_gradient(network: nn.Module, images: Tensor, target: tuple[int, int]) -> Tensor:
    from captum.attr import GuidedBackprop

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting backward hooks")
        gradient: Tensor = GuidedBackprop(network).attribute(images, target=target)
    return gradient[0]


def _label_of(model: MultiExitModel, target: int | str) -> int:
    if model.class_names and target in model.class_names:
        return model.class_names.index(str(target))
    if not str(target).isdecimal() or int(target) >= model.num_classes:
        raise InputError(
            f"{target!r} is not a class name of the model, "
            f"nor a label from 0 to {model.num_classes - 1}"
        )
    return int(target)


def _scaled(values: Tensor) -> Tensor:
    return (values / values.abs().max().clamp(min=torch.finfo(values.dtype).tiny)).detach().cpu()


def _picture(model: MultiExitModel, image: Tensor) -> Tensor:
    image = image.detach().float().cpu()
    if model.preprocessing is None:
        return _scaled(image - image.min())
    mean, std = torch.tensor([model.preprocessing.mean, model.preprocessing.std])[..., None, None]
    return torch.clamp(image * std + mean, 0, 1)
