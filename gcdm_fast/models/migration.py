"""Reading what checkpoint format 1 stored as today's configuration."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.staged import MultiExitModel, Stage, with_collaboration


def config_from_version_1(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """`keys` are those of its weights. Only attached models have changed."""
    exits = config.get("exits")
    if not isinstance(exits, list | tuple):
        return dict(config)
    # Its last exit was a new head in place of the rest of the backbone, unless only pooling and a
    # linear layer followed. Either way it was trained, and its channel axes were guessed.
    has_new_head = f"stages.{len(exits) - 1}.head.pool.norm.weight" in keys
    return {
        **config,
        "tail": "dropped" if has_new_head else "head",
        "keeps_classifier": False,
        "channel_axes": None,
    }


def adopt_version_1_heads(model: MultiExitModel, stored: Mapping[str, Any]) -> None:
    """Give a newly attached model the exits that its `stored` configuration had in format 1.

    Its owner's code builds today's exits, and the file's weights are for those.
    """
    config = model.config
    if not isinstance(config, AttachedConfig) or config.channel_axes is None:
        return
    if stored.get("exits") != list(config.exits):
        return
    model.config = config = replace(
        config, tail=stored["tail"], keeps_classifier=False, channel_axes=None, collaborative=False
    )
    like = next(model.parameters())
    feature = like.new_zeros(1, *model.input_shape)
    old_stages: Any = model.stages[: len(config.exits)]
    stages = []
    for index, old in enumerate(old_stages):
        with torch.no_grad():
            feature = copy_module(old.body, share_weights=True).eval().backbone(feature)
        old.body.is_last = old is old_stages[-1]
        with like.device:
            if config.tail == "dropped" or not old.body.is_last:
                head = config.new_head(index, feature.shape)
            else:
                head = old.head
                if getattr(old, "hint", None) is not None:
                    head.linear = nn.Linear(head.linear.in_features // 2, config.num_classes)
        head.linear.requires_grad_()
        stages.append(Stage(old.body, head).to(like.dtype))
    model.stages = nn.ModuleList(stages)
    if stored.get("collaborative"):
        collaborating = with_collaboration(model)
        model.stages, model.config = collaborating.stages, collaborating.config
    model.train(model.training)
