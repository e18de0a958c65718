"""Exits attached to an ordinary classifier, such as one of torchvision's or timm's."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.graph.cuts import Split, run_once
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import backbones
from gcdm_fast.models.attached_layers import Body, Part, grid_head, new_head
from gcdm_fast.models.changes import Changes, apply_changes
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.places import find_places
from gcdm_fast.models.presets import neutral_preprocessing
from gcdm_fast.models.pretrained import fixed_image_size, pretrained_preprocessing
from gcdm_fast.models.staged import MAX_CHANNELS, Head, ModelConfig, MultiExitModel, Stage
from gcdm_fast.ops.logits import MAX_EXITS

# A head's first layer reads at most this many values, so that it stays cheap beside a block.
_FINEST_GRID, _MOST_CELL_VALUES = 4, 4096
_CHOSEN_SHARES = 0.25, 0.5, 0.75


@dataclass(frozen=True, kw_only=True)
class AttachedConfig(ModelConfig):
    """A backbone with an exit after each module named in `exits`.

    Attributes:
        backbone: "torchvision/<name>" or "timm/<name>"; None if neither can rebuild it.
        backbone_options: Keyword arguments for that library.
        backbone_changes: The layers and settings in which it differs from theirs.
        frozen: Whether training leaves the backbone as it is.
        tail: What follows the last named module is that exit's "head", or one more "stage".
            It is "dropped" only in models from checkpoint format 1.
        keeps_classifier: Whether the last exit is the backbone's own classifier, frozen with it.
        channel_axes: Of the feature that each new head reads. Format 1 has None, and guesses.
        grids, hidden: The cells a side of each early head, and their hidden units. With no
            grids, the heads take a global average.
    """

    family: ClassVar[str] = "attached"

    exits: tuple[str, ...]
    backbone: str | None
    backbone_options: dict[str, Any] = field(hash=False)
    backbone_changes: Changes = field(hash=False, default_factory=dict)
    frozen: bool
    tail: str
    keeps_classifier: bool
    channel_axes: tuple[int, ...] | None
    grids: tuple[int, ...] = ()
    hidden: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        backbones.check_options(self.backbone_options)
        fields.choice("tail", self.tail, ("head", "stage", "dropped"))
        fields.assign(
            self,
            exits=_checked_exits(self.exits),
            backbone_options=json.loads(json.dumps(self.backbone_options)),
            backbone_changes=json.loads(json.dumps(self.backbone_changes)),
        )
        if self.channel_axes is not None:
            axes = fields.integers("channel_axes", self.channel_axes, 3, MAX_EXITS)
            fields.assign(self, channel_axes=axes)
        fields.assign(self, grids=tuple(self.grids))
        if self.grids:
            fields.integers("grids", self.grids, _FINEST_GRID, MAX_EXITS)
            fields.integer("hidden", self.hidden, MAX_CHANNELS)

    @property
    def exits_train_together(self) -> bool:
        return not (self.frozen and self.grids)

    @property
    def ends_in_own_answer(self) -> bool:
        return self.keeps_classifier

    @property
    def is_buildable(self) -> bool:
        return self.backbone is not None

    def build_stages(self) -> list[Stage]:
        if self.backbone is None:
            return super().build_stages()
        backbone = backbones.create_backbone(str(self.backbone), self.backbone_options)
        apply_changes(backbone, self.backbone_changes)
        shape = self.in_channels, *self.image_size
        return self.stages_of(Split(backbone.eval(), self.exits, shape))

    def stages_of(self, split: Split) -> list[Stage]:
        """Make the stages out of the backbone's own modules."""
        places = _head_places(split, self.tail)
        if self.channel_axes is not None and len(self.channel_axes) != len(places):
            raise InputError(f"channel_axes must have {len(places)} entries")
        cuts = [*split.cuts, *([min(split.last_block, places[-1])] if self.tail == "stage" else [])]
        like = next(split.network.parameters(), torch.empty(0))
        stages = []
        for index, (start, end) in enumerate(pairwise([0, *cuts])):
            is_last = index == len(cuts) - 1
            with like.device:
                if is_last and self.tail != "dropped":
                    head = self._last_head(split, end, places[-1])
                else:
                    head = self.new_head(index, split.shapes[end])
            stage = Stage(Body(split.part(start, end), self.frozen, is_last), head)
            stages.append(stage.to(like.dtype).train())
        parameters = [id(parameter) for stage in stages for parameter in stage.parameters()]
        if len(set(parameters)) < len(parameters):
            raise InputError("the backbone shares weights between the parts that these exits make")
        return stages

    def new_head(self, index: int, shape: Sequence[int], rest: Part | None = None) -> Head:
        axis = self.channel_axes[index] if self.channel_axes else self._guessed_axis(shape)
        if 0 <= index < len(self.grids) and len(shape) > 2:
            form = self.image_size, self.grids[index], self.hidden, self.num_classes
            return grid_head(shape, axis, *form)
        return new_head(shape, min(axis, len(shape) - 1), self.num_classes, rest)

    def _last_head(self, split: Split, start: int, before_classifier: int) -> Head:
        if split.linear is not None:
            pool, linear = split.up_to_linear(start, split.linear)
            if linear.out_features != self.num_classes:
                linear = nn.Linear(linear.in_features, self.num_classes)
            elif self.frozen or not self.keeps_classifier:
                linear.requires_grad_(not self.keeps_classifier)
            return Head(Part(pool, self.frozen), linear)
        if self.keeps_classifier:
            return Head(Part(split.part(start, split.end), self.frozen), nn.Identity())
        rest = Part(split.part(start, before_classifier), self.frozen)
        return self.new_head(-1, split.shapes[before_classifier], rest)

    def _guessed_axis(self, shape: Sequence[int]) -> int:
        """Channels come last, but for maps whose last two axes are shaped most like the image."""
        if len(shape) < 4:
            return len(shape) - 1
        height, width = self.image_size

        def distortion(rows: int, columns: int) -> float:
            return abs(math.log(rows * width / (columns * height)))

        channels_first = distortion(*shape[2:]) <= distortion(*shape[1:3])
        return 1 if channels_first else 3


def attach_exits(
    backbone: nn.Module,
    exits: Sequence[str] | None = None,
    num_classes: int | None = None,
    *,
    head: Literal["average", "grid"] | None = None,
    freeze: bool = False,
    image_size: int | tuple[int, int] | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    backbone_options: Mapping[str, Any] | None = None,
    new_classes: bool = False,
) -> MultiExitModel:
    """Cut a copy of `backbone` into stages, with an exit after each named module.

    The last exit is always the backbone's own answer. If more blocks follow the last name, they
    make one more stage; if only the backbone's head does, that is the named exit.

    Args:
        exits: Names from `backbone.named_modules()`, in the order in which they run. By default
            the blocks nearest to each quarter of the MACs.
        head: "average" pools a feature globally. "grid", the default with no names, keeps where
            things are and has a hidden layer. It is more accurate, but takes one image size.
        num_classes: By default the count of `class_names`, or else the backbone's own. With
            another count, the backbone's classifier is replaced.
        freeze: Train new layers only. The backbone's weights and BatchNorm statistics stay.
        image_size: By default that of `preprocessing`, or else the backbone's own.
        preprocessing: By default that of the backbone's weights, or else ImageNet's.
        backbone_options: Keyword arguments that the backbone was made with. A checkpoint needs
            those that changed more than torch's own layers and plain settings.
        new_classes: The classes are not the backbone's, though they are as many. Its classifier
            then trains, frozen or not.
    """
    if not isinstance(backbone, nn.Module):
        raise TypeError(f"backbone must be a torch.nn.Module, got {type(backbone).__name__}")
    head = head or ("grid" if exits is None else "average")
    fields.choice("head", head, ("average", "grid"))
    exits, options = None if exits is None else _checked_exits(exits), dict(backbone_options or {})
    backbones.check_options(options)
    channels = backbones.input_channels(backbone)
    size = image_size or (preprocessing and preprocessing.image_size) or fixed_image_size(backbone)
    identity = backbones.identify_backbone(
        backbone, (channels, *fields.height_and_width(size or 224)), options
    )
    published = preprocessing or pretrained_preprocessing(backbone, identity and identity.name)
    height, width = fields.height_and_width(size or published.image_size)

    copy = copy_module(backbone)
    held_in_eval = [m for m in copy.modules() if backbone.training and not m.training]
    exits = exits or _chosen_exits(copy.eval(), (channels, height, width))
    split = Split(copy.eval(), exits, (channels, height, width))
    if num_classes is None and class_names is not None:
        num_classes = len(class_names)
    if num_classes is None and split.classifier is None:
        raise InputError("the backbone has no classifier, so num_classes is needed")
    own_shape = split.shapes[split.end]
    num_classes = own_shape[1] if num_classes is None else num_classes
    tail = "stage" if split.last_block > split.cuts[-1] else "head"
    places = _head_places(split, tail)
    axes = tuple(map(split.channel_axis, places))
    widths = [split.shapes[place][axis] for place, axis in zip(places, axes, strict=True)][:-1]
    grids = [min(max(math.isqrt(_MOST_CELL_VALUES // n), 1), _FINEST_GRID) for n in widths]
    config = AttachedConfig(
        num_classes=num_classes,
        image_size=(height, width),
        in_channels=channels,
        exits=exits,
        backbone=identity and identity.name,
        backbone_options=identity.options if identity else options,
        backbone_changes=identity.changes if identity else {},
        frozen=freeze,
        tail=tail,
        keeps_classifier=own_shape[1:] == (num_classes,)
        and not new_classes
        and getattr(backbone, "num_classes", None) != 0,
        channel_axes=axes,
        grids=tuple(grids) if head == "grid" else (),
        hidden=0 if head != "grid" else 128 if num_classes <= 32 else 256,
    )
    model = MultiExitModel(config.stages_of(split), config)
    for module in held_in_eval:
        module.training = False
    model.class_names = class_names
    if preprocessing is None and published.channels != channels:
        published = neutral_preprocessing(model)
    model.preprocessing = preprocessing or replace(published, image_size=(height, width))
    if identity is None:
        warnings.warn(
            "torchvision and timm cannot rebuild this backbone, so its checkpoints will only open "
            "with load_model(path, into=model). If one of them made it, pass backbone_options.",
            stacklevel=2,
        )
    return model


def _chosen_exits(network: nn.Module, shape: tuple[int, int, int]) -> tuple[str, ...]:
    run_once(network, probe_images(shape, 1).to(next(network.parameters())))
    places = find_places(network, shape, MAX_EXITS)
    if not places:
        raise InputError("the backbone has no block that an exit could follow")
    nearest = (min(places, key=lambda place: abs(place.share - s)) for s in _CHOSEN_SHARES)
    return tuple(dict.fromkeys(place.name for place in nearest))


def _head_places(split: Split, tail: str) -> list[int]:
    """Where each new head would read its feature. The last replaces the classifier."""
    if tail == "dropped":
        return split.cuts
    before = split.end if split.classifier is None else split.classifier - 1
    places = (place for place in range(before, split.cuts[-1], -1) if split.can_cut(place))
    return [*split.cuts[: None if tail == "stage" else -1], next(places, split.cuts[-1])]


def _checked_exits(exits: Sequence[str]) -> tuple[str, ...]:
    names = fields.names("exits", exits)
    if not names:
        raise InputError("exits must name at least one module of the backbone")
    if len(names) > MAX_EXITS:
        raise InputError(f"exits may name at most {MAX_EXITS} modules, got {len(names)}")
    return names
