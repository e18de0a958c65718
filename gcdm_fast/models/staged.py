"""The stage interface, which every model family implements and all other code relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing

MAX_CLASSES = 1_000_000
MAX_CHANNELS = 4096

Features = tuple[Tensor, ...]


class Head(nn.Module):
    """An exit: `pool` makes a vector `[B, width]`, and `linear` makes logits `[B, K]` of it."""

    def __init__(self, pool: nn.Module, linear: nn.Linear) -> None:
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


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What every model states about itself. A family adds the fields that rebuild its stages."""

    family: ClassVar[str] = "custom"

    num_classes: int
    image_size: tuple[int, int]
    in_channels: int = 3

    def __post_init__(self) -> None:
        fields.assign(
            self,
            num_classes=fields.integer("num_classes", self.num_classes, MAX_CLASSES),
            image_size=fields.height_and_width(self.image_size),
            in_channels=fields.integer("in_channels", self.in_channels, MAX_CHANNELS),
        )

    def build_stages(self) -> list[Stage]:
        """Make freshly initialised stages."""
        raise ValueError(
            "the model's code is its owner's, so build it and call load_model(path, into=model)"
        )

    def build(self) -> "MultiExitModel":
        return MultiExitModel(self.build_stages(), self)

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
            raise ValueError(f"got {len(checked)} class names for {self.num_classes} classes")
        self._class_names = checked

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing | None) -> None:
        if preprocessing is not None:
            given = (preprocessing.channels, *preprocessing.image_size)
            if given != self.input_shape:
                raise ValueError(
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
            self._check(images)
        features: Features = (images,)
        exits = []
        for stage in self.stages:
            features, logits = stage(features)
            exits.append(logits)
        return torch.stack(exits)

    def _check(self, images: Tensor) -> None:
        channels = self.config.in_channels
        if images.ndim != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise ValueError(
                f"images must be floating point, [batch, {channels}, height, width]; "
                f"got {images.dtype}, {list(images.shape)}"
            )
