"""Working under a default device that the caller has set with `torch.set_default_device`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def cpu_by_default() -> AbstractContextManager[Any]:
    """For work that names its devices itself. A device's `with` block slows every call."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def preferred_device() -> torch.device:
    """Torch's default device if one is set, or else the GPU if there is one."""
    if (default := torch.get_default_device()).type != "cpu":
        return default
    return torch.accelerator.current_accelerator(check_available=True) or default
