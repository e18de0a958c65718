"""One step of training, and all the state that it changes."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gcdm_fast.models import MultiExitModel
from gcdm_fast.training.dense import DenseNetwork
from gcdm_fast.training.hardware import autocast, feature_dtype
from gcdm_fast.training.imta import SecondPhase, equilibrate_gradients
from gcdm_fast.training.objective import training_loss
from gcdm_fast.training.recipes import Recipe


class Trainer:
    """Trains a float32 model in place, on the device that it is on, with batches of one shape.

    Attributes:
        model: The model in training. In IMTA's second phase, it is a new one.
        kept: The model to validate and save: `model`, or its running average.
    """

    def __init__(self, model: MultiExitModel, recipe: Recipe, *, distributed: bool = False) -> None:
        self.recipe = recipe
        self.device = next(model.parameters()).device
        self.dtype = feature_dtype(recipe.precision, self.device)
        for module in model.train().modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        network: SecondPhase | DenseNetwork | _Autocast
        if recipe.second_phase:
            network = SecondPhase(model, self.dtype)
        elif DenseNetwork.suits(model):
            network = DenseNetwork(model, self.dtype, graphs=self.device.type == "cuda")
        else:
            network = _Autocast(model, self.dtype)
        self.model: MultiExitModel = network.model
        self.kept = copy.deepcopy(self.model) if recipe.averaging else self.model
        self.network = _replicated(network) if distributed else network
        self.optimizer = self._make_optimizer()

    def step(self, images: Tensor, labels: Tensor, learning_rate: float) -> Tensor:
        """Learn from one batch, and return its loss without waiting for the device."""
        with torch.enable_grad():
            loss = training_loss(self.recipe, self.network(images), labels)
            loss.backward()
        if self.recipe.gradient_equilibrium:
            equilibrate_gradients(self.model)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def update_average(self, steps_done: int) -> None:
        if self.kept is not self.model:
            # The first steps weigh more, so that the random start is soon forgotten.
            weight = max(1 - self.recipe.averaging, 9 / (8 + steps_done))
            torch._foreach_lerp_(_floats(self.kept), _floats(self.model), weight)

    def state(self) -> dict[str, Tensor]:
        """The very tensors that steps change, by name."""
        state = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        if self.kept is not self.model:
            state |= {f"average.{key}": value for key, value in self.kept.state_dict().items()}
        for key, parameter in self.model.named_parameters():
            if parameter in self.optimizer.state:
                state[f"momentum.{key}"] = self.optimizer.state[parameter]["momentum_buffer"]
        return state

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        state = self.state()
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in saved.items()}:
            raise ValueError("the saved run has other weights than this model")
        for key, tensor in state.items():
            tensor.copy_(saved[key])

    def _make_optimizer(self) -> torch.optim.SGD:
        recipe = self.recipe
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.ndim > 1 or recipe.decay_norms]},
            {"params": [p for p in parameters if p.ndim <= 1 and not recipe.decay_norms]},
        ]
        groups[0]["weight_decay"] = recipe.weight_decay
        optimizer = torch.optim.SGD(
            groups,
            recipe.learning_rate,
            recipe.momentum,
            nesterov=recipe.nesterov and recipe.momentum > 0,
            fused=self.device.type in ("cpu", "cuda") or None,
        )
        if recipe.momentum:
            # Zeros give the same first step as none, and a state that always has the same keys.
            for parameter in parameters:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer


class _Autocast(nn.Module):
    def __init__(self, model: MultiExitModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.dtype):
            logits: Tensor = self.model(images)
        return logits


def _replicated(network: nn.Module) -> DistributedDataParallel:
    # Running statistics matter only in validation, so they are shared then, not at every step.
    accepted = inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers"
    options: dict[str, Any] = {switch: False}
    may_skip_layers = isinstance(network, _Autocast)
    return DistributedDataParallel(network, find_unused_parameters=may_skip_layers, **options)


def _floats(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
