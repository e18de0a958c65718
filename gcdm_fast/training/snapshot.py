"""Noticing cheaply that a model's owner has changed it between two steps."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


class Snapshot:
    """Of the layers, their settings, modes and hooks, and which weights train."""

    def __init__(self, model: nn.Module) -> None:
        self._tables: list[Any] = [getattr(every_module, f"_global_{name}") for name in _HOOKS]
        for module in model.modules():
            self._tables += [vars(module), module._modules, module._parameters, module._buffers]
            self._tables += [getattr(module, f"_{name}") for name in _HOOKS]
        self._copies = [dict(table) for table in self._tables]
        self._parameters = list(model.parameters())
        self._tensors = [*self._parameters, *model.buffers()]
        self._state = self._state_now()

    def is_current(self) -> bool:
        try:
            return self._copies == self._tables and self._state == self._state_now()
        except (RuntimeError, ValueError):  # A replaced tensor or array was compared by value.
            return False

    def _state_now(self) -> list[int]:
        """A CUDA graph would go on using memory that a tensor has left."""
        trains = [parameter.requires_grad for parameter in self._parameters]
        return [*trains, *(tensor.data_ptr() for tensor in self._tensors)]
