"""The stage interface, which every model family implements and all other code relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.models.copying import copy_module

MAX_CLASSES = 1_000_000
MAX_CHANNELS = 4096

Features = tuple[Tensor, ...]


class Head(nn.Module):
    """An exit: `pool` makes a vector `[B, width]`, and `linear` makes logits `[B, K]` of it.

    Where a backbone does not end in a linear layer, `pool` gives its logits, and `linear` is empty.
    """

    def __init__(self, pool: nn.Module, linear: nn.Linear | nn.Identity) -> None:
        super().__init__()
        self.pool = pool
        self.linear = linear

    def forward(self, feature: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.pool(feature))
        return logits


class Stage(nn.Module):
    """The work between two exits: `stage(features) -> (features, logits)`.

    Features are a flat tuple of batch-first tensors: `(images,)` into the first stage, `()` out of
    the last, and between them only what later stages read. `body(features)` returns the next
    features and the one tensor that `head` reads. Stages share no parameters and keep nothing
    between calls, so a caller may drop samples between them, or trace each on its own.
    """

    def __init__(self, body: nn.Module, head: Head) -> None:
        super().__init__()
        self.body = body
        self.head = head

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        features, exit_feature = self.body(features)
        return features, self.head(exit_feature)


class CollaborativeStage(Stage):
    """A stage whose exit also reads the logits of the exit before (IMTA's inline collaboration).

    Those logits travel as the last feature. It starts out giving the logits of the stage that it
    is made from, whose body and pooling it shares.
    """

    def __init__(self, stage: Stage, classes: int, is_first: bool, is_last: bool) -> None:
        old = stage.head.linear
        weight = old.weight if isinstance(old, nn.Linear) else torch.eye(classes)
        bias, width = getattr(old, "bias", None), weight.shape[1]
        linear = nn.Linear(width if is_first else 2 * width, classes)
        with torch.no_grad():
            linear.weight.zero_()[:, :width] = weight
            linear.bias.zero_().add_(0 if bias is None else bias)
        super().__init__(stage.body, Head(stage.head.pool, linear))
        self.is_last = is_last
        self.hint = None
        if not is_first:
            self.hint = nn.Sequential(nn.Linear(classes, width), nn.BatchNorm1d(width), nn.ReLU())

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        count: Any = self.body.features_read
        # By index, because torch.fx cannot iterate over an input.
        passed, exit_feature = self.body(tuple(features[i] for i in range(count)))
        earlier = None if self.hint is None else features[count]
        logits = self.classify(self.head.pool(exit_feature), earlier)
        return () if self.is_last else (*passed, logits), logits

    def classify(self, pooled: Tensor, earlier_logits: Tensor | None) -> Tensor:
        if self.hint is not None:
            pooled = torch.cat([pooled, self.hint(earlier_logits)], dim=1)
        logits: Tensor = self.head.linear(pooled)
        return logits


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What every model states about itself. A family adds the fields that rebuild its stages.

    Attributes:
        collaborative: Whether each exit also reads the logits of the one before.
    """

    family: ClassVar[str] = "custom"

    num_classes: int
    image_size: tuple[int, int]
    in_channels: int = 3
    collaborative: bool = False

    def __post_init__(self) -> None:
        fields.assign(
            self,
            num_classes=fields.integer("num_classes", self.num_classes, MAX_CLASSES),
            image_size=fields.height_and_width(self.image_size),
            in_channels=fields.integer("in_channels", self.in_channels, MAX_CHANNELS),
        )

    @property
    def is_buildable(self) -> bool:
        """Whether the fields say enough for `build`."""
        return type(self).build_stages is not ModelConfig.build_stages

    @property
    def exits_train_together(self) -> bool:
        return True

    @property
    def ends_in_own_answer(self) -> bool:
        """Whether the last exit is a whole network that the others only stand in for."""
        return False

    def build_stages(self) -> list[Stage]:
        """Make freshly initialised stages."""
        raise InputError(
            "the model's code is its owner's, so build it and call load_model(path, into=model)"
        )

    def build(self) -> "MultiExitModel":
        stages = self.build_stages()
        if self.collaborative:
            stages = _collaborating(stages, self.num_classes)
        return MultiExitModel(stages, self)

    def build_empty(self) -> "MultiExitModel":
        """Make the model without memory for its weights, ready to have them assigned."""
        with torch.device("meta"):
            return self.build()


class MultiExitModel(nn.Module):
    """A classifier with C exits: images `[B, channels, height, width]` to logits `[C, B, K]`.

    Attributes:
        stages: One `Stage` for each exit.
        config: The architecture.
        class_names: One for each label, or None if unknown.
        preprocessing: How images become this model's input, or None if unknown.
        metadata: Any JSON-serialisable facts to keep in the checkpoint.
    """

    def __init__(self, stages: Iterable[Stage], config: ModelConfig) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.config = config
        self.metadata: dict[str, Any] = {}
        self._class_names: tuple[str, ...] | None = None
        self._preprocessing: Preprocessing | None = None

    @property
    def num_exits(self) -> int:
        return len(self.stages)

    @property
    def num_classes(self) -> int:
        return self.config.num_classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        checked = None if names is None else fields.names("class_names", names)
        if checked is not None and len(checked) != self.num_classes:
            raise InputError(f"got {len(checked)} class names for {self.num_classes} classes")
        self._class_names = checked

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing | None) -> None:
        if preprocessing is not None:
            given = (preprocessing.channels, *preprocessing.image_size)
            if given != self.input_shape:
                raise InputError(
                    f"the preprocessing gives images of shape {given}, "
                    f"but the model takes {self.input_shape}"
                )
        self._preprocessing = preprocessing

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """(channels, height, width) of the images that the model is configured for."""
        return (self.config.in_channels, *self.config.image_size)

    def forward(self, images: Tensor) -> Tensor:
        if not isinstance(images, torch.fx.Proxy):
            self.check_images(images)
        features: Features = (images,)
        exits = []
        for stage in self.stages:
            features, logits = stage(features)
            exits.append(logits)
        return torch.stack(exits)

    def check_images(self, images: Tensor) -> None:
        channels = self.config.in_channels
        if images.ndim != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise InputError(
                f"images must be floating point, [batch, {channels}, height, width]; "
                f"got {images.dtype}, {list(images.shape)}"
            )


def with_collaboration(model: MultiExitModel) -> MultiExitModel:
    """Return a copy whose exits also read the logits before them. As yet it answers the same."""
    if model.config.collaborative:
        raise InputError("the model's exits already collaborate: it has had IMTA's second phase")
    if not all(hasattr(stage.body, "features_read") for stage in model.stages):
        raise InputError("each stage's body must state its number of features as `features_read`")
    stages: Any = model.stages
    replaced = (part for stage in stages for part in (stage, stage.head, stage.head.linear))
    if any(part._forward_hooks or part._forward_pre_hooks for part in replaced):
        raise InputError("collaboration replaces each stage and its head, so remove their hooks")
    result = copy_module(model)
    weight = next(model.parameters())
    with weight.device:
        result.stages = nn.ModuleList(_collaborating(list(result.stages), model.num_classes))
    result.config = replace(model.config, collaborative=True)
    return result.to(weight.dtype).train(model.training)


def _collaborating(stages: Sequence[Any], classes: int) -> list[Stage]:
    return [CollaborativeStage(s, classes, s is stages[0], s is stages[-1]) for s in stages]
