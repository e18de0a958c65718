"""An accelerated network, and its file."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from gcdm_fast import fields
from gcdm_fast.acceleration.networks import float32_copy, with_exits
from gcdm_fast.acceleration.summary import Summary
from gcdm_fast.errors import InputError
from gcdm_fast.exits.policy import METADATA_KEY, ExitPolicy, policy_from_json
from gcdm_fast.files import StrPath
from gcdm_fast.inference import EarlyExit
from gcdm_fast.models import MultiExitModel, load_model, save_model
from gcdm_fast.models.checkpoint import read_description


class Accelerated(EarlyExit):
    """An engine, with the `summary` of what it gained."""

    def __init__(self, model: MultiExitModel, policy: ExitPolicy, summary: Summary) -> None:
        super().__init__(model, policy)
        self.summary = summary

    def save(self, path: StrPath) -> None:
        """Write one checkpoint, with the policy and the summary in its metadata, atomically."""
        record = {"policy": self.policy and self.policy.as_json(), "summary": asdict(self.summary)}
        save_model(self.model, path, metadata={METADATA_KEY: record})


def load_accelerated(
    path: StrPath, network: nn.Module | None = None, *, device: torch.device | str | None = None
) -> Accelerated:
    """Open what `Accelerated.save` wrote.

    Args:
        network: One of the same architecture, unless torchvision or timm can rebuild it. Its
            weights are not used, and it is not changed.
    """
    description = read_description(path)
    if not isinstance(record := description["metadata"].get(METADATA_KEY), dict):
        raise InputError(f"{path} is a checkpoint, but `accelerate` did not write it")
    into: Any = None if network is None else float32_copy(network)
    if into is None and isinstance(description["changes"], str):
        raise InputError(
            f"{path} holds no code for its network, so call load_accelerated(path, network)"
        )
    try:
        summary = fields.from_mapping(Summary, record["summary"])
        config = description["config"]
        shape = config["in_channels"], *config["image_size"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} has a damaged record of its acceleration: {error}") from error
    if into is not None and not isinstance(into, MultiExitModel):
        into = with_exits(into, config.get("exits", ()), shape)
    model = load_model(path, device=device, into=into)
    return Accelerated(model, policy_from_json(record.get("policy"), path), summary)
