"""The forms that logits take, and their checks. No pointer reaches a kernel without these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gcdm_fast.errors import InputError

# What the kernels take: one tensor, or two or more [B, K] tensors of one dtype, device and layout.
Exits = Tensor | tuple[Tensor, ...]

MAX_EXITS = 128
MAX_SAMPLES = 2**30
MAX_CLASSES = 2**24
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def shape_of(logits: Exits) -> tuple[int, ...]:
    return (len(logits), *logits[0].shape) if isinstance(logits, tuple) else logits.shape


def first_of(logits: Exits) -> Tensor:
    """A tensor with the dtype and device of all the exits."""
    return logits[0] if isinstance(logits, tuple) else logits


def stacked(logits: Exits) -> Tensor:
    return torch.stack(logits) if isinstance(logits, tuple) else logits


def check_floats(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}")


def check_same_device(name: str, value: Tensor, logits: Tensor) -> None:
    if value.device != logits.device:
        raise InputError(f"{name} is on {value.device}, but the logits are on {logits.device}")


def check_sizes(name: str, exits: int, samples: int, classes: int) -> None:
    if not 1 <= exits <= MAX_EXITS:
        raise InputError(f"{name} must have 1 to {MAX_EXITS} exits, got {exits}")
    if not 1 <= classes <= MAX_CLASSES:
        raise InputError(f"{name} must have 1 to {MAX_CLASSES} classes, got {classes}")
    # Under torch.export, a comparison would bound a batch size that the user left free.
    if samples.__class__ is int and samples > MAX_SAMPLES:
        raise InputError(f"{name} must have at most {MAX_SAMPLES} samples, got {samples}")


def checked_exits(logits: Tensor | Sequence[Tensor]) -> Exits:
    if not isinstance(logits, Tensor):
        return _checked_sequence(logits)
    check_floats("logits", logits)
    shape = logits.shape
    if len(shape) != 3:
        raise InputError(f"logits must be [exits, batch, classes], got shape {list(shape)}")
    check_sizes("logits", *shape)
    return logits


def check_step(fused_evidence: Tensor | None, exit_logits: Tensor) -> None:
    check_floats("exit_logits", exit_logits)
    shape = exit_logits.shape
    if len(shape) != 2:
        raise InputError(f"exit_logits must be [batch, classes], got shape {list(shape)}")
    check_sizes("exit_logits", 1, *shape)
    if fused_evidence is None:
        return
    check_floats("fused_evidence", fused_evidence)
    check_same_device("fused_evidence", fused_evidence, exit_logits)
    if fused_evidence.shape != shape:
        raise InputError(
            f"fused_evidence must have the shape of exit_logits, {list(shape)}, "
            f"got {list(fused_evidence.shape)}"
        )


def _checked_sequence(logits: Sequence[Tensor]) -> Exits:
    if not isinstance(logits, Sequence):
        raise TypeError(f"logits must be a tensor or a list of them, got {type(logits).__name__}")
    exits = tuple(logits)
    if not exits:
        raise InputError("logits must have at least one exit, got an empty sequence")
    first = exits[0]
    check_floats("logits[0]", first)
    shape, dtype, device, strides = first.shape, first.dtype, first.device, first.stride()
    if len(shape) != 2:
        raise InputError(f"logits[0] must be [batch, classes], got shape {list(shape)}")
    check_sizes("logits", len(exits), *shape)
    alike = len(exits) > 1
    for index, one in enumerate(exits[1:], 1):
        is_tensor = isinstance(one, Tensor)
        if not (is_tensor and one.dtype == dtype and one.shape == shape and one.device == device):
            name = f"logits[{index}]"
            check_floats(name, one)
            check_same_device(name, one, first)
            if one.shape != shape:
                raise InputError(
                    f"{name} has shape {list(one.shape)}, but logits[0] has {list(shape)}"
                )
            alike = False
        elif one.stride() != strides:
            alike = False
    return exits if alike else torch.stack(exits)
