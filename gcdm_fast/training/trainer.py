"""One step of training, and all the state that it changes."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gcdm_fast.errors import InputError
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.copying import copy_module
from gcdm_fast.training.dense import DenseNetwork, GraphedStep, obstacle
from gcdm_fast.training.frozen import Heads
from gcdm_fast.training.hardware import feature_dtype
from gcdm_fast.training.imta import SecondPhase, equilibrate_gradients
from gcdm_fast.training.objective import training_loss
from gcdm_fast.training.plain import PlainNetwork, use_fastest_layout
from gcdm_fast.training.recipes import Recipe
from gcdm_fast.training.snapshot import Snapshot


class Trainer:
    """Trains a float32 model in place, on the device that it is on, with batches of one shape.

    A model in eval mode is put in training mode. One in training mode keeps any layer in eval mode.
    Hooks, frozen weights and modes may change between steps.

    Attributes:
        model: The model in training. In IMTA's second phase, it is a new one.
        kept: The model to validate and save: `model`, or its running average.
        heads: With `on_features`, steps take its `fixed_features` in place of images.
        reason: Why steps run under autograd, or None if they take our own faster pass.
    """

    def __init__(
        self,
        model: MultiExitModel,
        recipe: Recipe,
        *,
        distributed: bool = False,
        on_features: bool = False,
    ) -> None:
        self.recipe = recipe
        self.device = next(model.parameters()).device
        self.dtype = feature_dtype(recipe.precision, self.device)
        held_in_eval = [m for m in model.modules() if model.training and not m.training]
        model.train()
        for module in held_in_eval:
            module.training = False
        self._layout = use_fastest_layout(model)
        self._distributed = distributed
        self.heads = Heads(model, self.dtype, self._layout) if on_features else None
        self._second_phase = SecondPhase(model, self.dtype) if recipe.second_phase else None
        self.model: MultiExitModel = self._second_phase.model if self._second_phase else model
        self.kept = copy_module(self.model) if recipe.averaging else self.model
        self.optimizer = self._make_optimizer()
        self._trained: list[nn.Parameter] = []
        self.reason: str | None = None
        self._graphed: GraphedStep | None = None
        self._follow_model()

    def step(self, images: Tensor, labels: Tensor, learning_rate: float) -> Tensor:
        """Learn from one batch, and return its loss without waiting for the device."""
        if not self._snapshot.is_current():
            self._follow_model()
        if self._graphed and self._graphed.suits(images):
            loss = self._graphed(images, labels)
        else:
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
            raise InputError("the saved run has other weights than this model")
        for key, tensor in state.items():
            tensor.copy_(saved[key])

    def _follow_model(self) -> None:
        """Make the network and the optimizer suit the model as it is now."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not trained:
            raise InputError("the model has no weights to train: all are frozen")
        was_plain, self.reason = self.reason is not None, obstacle(self.model)
        is_same = [*map(id, trained)] == [*map(id, self._trained)]
        if not (is_same and was_plain and self.reason):
            self._optimize(trained)
            self._trained = trained
            vars(self).pop("network", None)  # An old replica must let go of the gradients first.
            network = self._make_network()
            self.network = _replicated(network) if self._distributed else network
            self._graphed = None
            if isinstance(self.network, DenseNetwork) and self.device.type == "cuda":
                loss = partial(training_loss, self.recipe)
                self._graphed = GraphedStep(self.model, self.dtype, loss)
        self._snapshot = Snapshot(self.model)

    def _make_network(self) -> nn.Module:
        if self._second_phase:
            return self._second_phase
        if self.heads:
            return self.heads
        if self.reason:
            return PlainNetwork(self.model, self.dtype, self._layout)
        return DenseNetwork(self.model, self.dtype, graphs=self.device.type == "cuda")

    def _make_optimizer(self) -> torch.optim.SGD:
        recipe = self.recipe
        groups: list[dict[str, Any]] = [{"params": []}, {"params": []}]
        groups[0]["weight_decay"] = recipe.weight_decay
        return torch.optim.SGD(
            groups,
            recipe.learning_rate,
            recipe.momentum,
            nesterov=recipe.nesterov and recipe.momentum > 0,
            fused=self.device.type in ("cpu", "cuda") or None,
        )

    def _optimize(self, parameters: list[nn.Parameter]) -> None:
        decayed, others = (group["params"] for group in self.optimizer.param_groups)
        known = {*decayed, *others}
        for parameter in (p for p in parameters if p not in known):
            (decayed if parameter.ndim > 1 or self.recipe.decay_norms else others).append(parameter)
            if self.recipe.momentum:
                # Zeros give the same first step as none, and a state with the same keys throughout.
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _replicated(network: nn.Module) -> DistributedDataParallel:
    # Running statistics matter only in validation, so they are shared then, not at every step.
    accepted = inspect.signature(DistributedDataParallel).parameters
    switch = "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers"
    options: dict[str, Any] = {switch: False}
    may_skip_layers = isinstance(network, PlainNetwork)
    return DistributedDataParallel(network, find_unused_parameters=may_skip_layers, **options)


def _floats(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
