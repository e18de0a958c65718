"""Giving a trained model other classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gcdm_fast.errors import InputError
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.staged import MultiExitModel


@torch.no_grad()
def change_classes(model: MultiExitModel, names: Sequence[str]) -> None:
    """Replace each exit's last layer, in place. A class that stays keeps its weights."""
    stages: Any = model.stages
    if model.config.collaborative or any(type(s.head.linear) is not nn.Linear for s in stages):
        raise InputError(
            "the model's classes cannot be changed, since its exits collaborate or do not all "
            "end in a linear layer"
        )
    old_labels = {name: label for label, name in enumerate(model.class_names or ())}
    kept = {new: old_labels[name] for new, name in enumerate(names) if name in old_labels}
    for stage in stages:
        old = stage.head.linear
        stage.head.linear = nn.Linear(old.in_features, len(names)).to(old.weight)
        for key, values in old.named_parameters():
            stage.head.linear.get_parameter(key)[[*kept]] = values[[*kept.values()]]
    model.config = replace(model.config, num_classes=len(names))
    if isinstance(model.config, AttachedConfig):
        model.config = replace(model.config, keeps_classifier=False)
    model.class_names = names
