"""Whole classifiers in a row, as the exits of one model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.graph.cuts import run_once
from gcdm_fast.graph.modules import answer_picker
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import backbones
from gcdm_fast.models.changes import apply_changes
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.pretrained import fixed_image_size, pretrained_preprocessing
from gcdm_fast.models.staged import Features, Head, ModelConfig, MultiExitModel, Stage
from gcdm_fast.ops.logits import MAX_EXITS

Member = nn.Module | tuple[nn.Module, Preprocessing | int | tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class CascadeConfig(ModelConfig):
    """A member has its `preprocessing`, and the `name`, `options` and `changes` that build it."""

    family: ClassVar[str] = "cascade"

    members: tuple[dict[str, Any], ...] = field(hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        members = json.loads(json.dumps(self.members))
        keys = {"name", "options", "changes", "preprocessing"}
        if not 1 <= len(members) <= MAX_EXITS or any(
            not isinstance(member, dict) or set(member) != keys for member in members
        ):
            raise InputError(f"a cascade has 1 to {MAX_EXITS} members, each with {sorted(keys)}")
        for member in members:
            backbones.check_options(member["options"])
        fields.assign(self, members=tuple(members))

    @property
    def exits_train_together(self) -> bool:
        return False

    @property
    def ends_in_own_answer(self) -> bool:
        return True

    @property
    def is_buildable(self) -> bool:
        return all(member["name"] for member in self.members)

    def build_stages(self) -> list[Stage]:
        if not self.is_buildable:
            return super().build_stages()
        networks = [backbones.create_backbone(str(m["name"]), m["options"]) for m in self.members]
        for network, member in zip(networks, self.members, strict=True):
            apply_changes(network, member["changes"])
        return self.stages_of(networks)

    def stages_of(self, networks: Sequence[nn.Module]) -> list[Stage]:
        wanted = [fields.from_mapping(Preprocessing, m["preprocessing"]) for m in self.members]
        bodies = [
            _Member(network, _Adapter(wanted[-1], own), network is networks[-1])
            for network, own in zip(networks, wanted, strict=True)
        ]
        return [Stage(body, Head(nn.Identity(), nn.Identity())) for body in bodies]


class _Adapter(nn.Module):
    """From images as the last member takes them, to those that another would have been given."""

    def __init__(self, given: Preprocessing, wanted: Preprocessing) -> None:
        super().__init__()
        # What the last member's crop has cut off cannot be had back.
        kept = min(wanted.crop_fraction / given.crop_fraction, 1)
        self.margins = [round(side * (1 - kept) / 2) for side in given.image_size]
        self.size = wanted.image_size
        sides = [side - 2 * m for side, m in zip(given.image_size, self.margins, strict=True)]
        self.shrinking = [max(a // b, 1) for a, b in zip(sides, self.size, strict=True)]
        pooled = tuple(side // factor for side, factor in zip(sides, self.shrinking, strict=True))
        self.resizes = pooled != self.size
        self.is_normalised_alike = (given.mean, given.std) == (wanted.mean, wanted.std)
        if not self.is_normalised_alike:
            mean, std, new_mean, new_std = (
                torch.tensor(values)[:, None, None]
                for values in (given.mean, given.std, wanted.mean, wanted.std)
            )
            self.scale, self.shift = (
                nn.Buffer(std / new_std),
                nn.Buffer((mean - new_mean) / new_std),
            )

    def forward(self, images: Tensor) -> Tensor:
        top, left = self.margins
        if top or left:
            images = images[:, :, top : -top or None, left : -left or None]
        if max(self.shrinking) > 1:
            images = functional.avg_pool2d(images, self.shrinking)
        if self.resizes:
            images = functional.interpolate(images, self.size, mode="bilinear", align_corners=True)
        return images if self.is_normalised_alike else images * self.scale + self.shift


class _Member(nn.Module):
    """A stage's body. Its features are the images."""

    features_read = 1

    def __init__(self, network: nn.Module, adapter: _Adapter, is_last: bool) -> None:
        super().__init__()
        self.adapter, self.network, self.is_last = adapter, network, is_last

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        # A copy, unless it is the last, since a network may change its input.
        images = features[0] if self.is_last else features[0].clone()
        output = self.network(self.adapter(images))
        return () if self.is_last else features[:1], answer_picker(output)(output)


def cascade(
    members: Sequence[Member], *, class_names: Sequence[str] | None = None
) -> MultiExitModel:
    """Make a model whose exits are copies of these classifiers, the cheapest first.

    A member is a network, or `(network, preprocessing)`, or `(network, image_size)`. By default
    its preprocessing is that of its weights. The model takes the last member's images.
    """
    if not isinstance(members, list | tuple) or not members:
        raise InputError("a cascade needs a list of networks, the cheapest first")
    networks, descriptions, counts = [], [], []
    for member in members:
        network, wish = member if isinstance(member, tuple) else (member, None)
        if not isinstance(network, nn.Module) or isinstance(network, MultiExitModel):
            raise TypeError(
                f"a member must be an ordinary classifier, got {type(network).__name__}"
            )
        networks.append(copy_module(network).eval())
        preprocessing, identity = _described(network, wish)
        shape = preprocessing.channels, *preprocessing.image_size
        answer = run_once(networks[-1], probe_images(shape, 1).to(next(network.parameters())))[0]
        if answer.ndim != 2:
            raise InputError(f"a member gives {[*answer.shape]}, and not logits [batch, classes]")
        counts.append((answer.shape[1], preprocessing.channels))
        rebuilding = (
            identity._asdict() if identity else {"name": None, "options": {}, "changes": {}}
        )
        descriptions.append(rebuilding | {"preprocessing": asdict(preprocessing)})
    if len(set(counts)) > 1:
        raise InputError(f"the members differ in their (classes, channels): {counts}")
    config = CascadeConfig(
        num_classes=counts[-1][0],
        image_size=preprocessing.image_size,
        in_channels=preprocessing.channels,
        members=tuple(descriptions),
    )
    weight = next(networks[-1].parameters())
    model = MultiExitModel(config.stages_of(networks), config).to(weight.device, weight.dtype)
    model.class_names, model.preprocessing = class_names, preprocessing
    return model.eval()


def _described(network: nn.Module, wish: Any) -> tuple[Preprocessing, backbones.Identity | None]:
    given = wish if isinstance(wish, Preprocessing) else None
    size = given.image_size if given else wish or fixed_image_size(network)
    channels = given.channels if given else backbones.input_channels(network)
    identity = backbones.identify_backbone(
        network, (channels, *fields.height_and_width(size or 224)), {}
    )
    preprocessing = given or pretrained_preprocessing(network, identity and identity.name)
    if preprocessing.channels != channels:
        preprocessing = Preprocessing(
            image_size=preprocessing.image_size, mean=(0.5,) * channels, std=(0.5,) * channels
        )
    return replace(preprocessing, image_size=size or preprocessing.image_size), identity
