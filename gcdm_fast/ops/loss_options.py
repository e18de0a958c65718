"""The losses' options, checked and put in the form that every backend reads."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from gcdm_fast.errors import InputError

Kind = Literal["softmax", "ce", "mse"]
Reduction = Literal["mean", "sum", "none"]

IGNORED_LABEL = -100
MAX_TEMPERATURES = 8

# These codes and the order of the fields are those of csrc/rows/loss_state.h and csrc/binding.
NO_EVIDENTIAL, SOFTMAX, CROSS_ENTROPY, SQUARED_ERROR = range(4)
NO_REDUCTION, MEAN, SUM = range(3)
_KINDS = {"softmax": SOFTMAX, "ce": CROSS_ENTROPY, "mse": SQUARED_ERROR}
_REDUCTIONS = {"mean": MEAN, "sum": SUM, "none": NO_REDUCTION}


class LossOptions(NamedTuple):
    # Inverse temperatures. The evidential term uses the first, and JS those from first_js_rate on.
    rates: Sequence[float]
    first_js_rate: int
    js_weight: float
    detach_teacher: bool
    kind: int
    exit_weights: Sequence[float]  # empty for all ones
    label_smoothing: float
    reduction: int


LOSS_OPTIONS_SCHEMA = (
    "float[] rates, int first_js_rate, float js_weight, bool detach_teacher, int kind, "
    "float[] exit_weights, float label_smoothing, int reduction"
)


def js_options(
    temperatures: Sequence[float] | float, detach_teacher: bool, reduction: Reduction
) -> LossOptions:
    reduction_code = _code("reduction", reduction, _REDUCTIONS)
    rates = _rates(temperatures)
    return LossOptions(rates, 0, 1.0, bool(detach_teacher), NO_EVIDENTIAL, (), 0.0, reduction_code)


def gcdm_options(
    exits: int,
    js_weight: float | None,
    temperatures: Sequence[float] | float,
    detach_teacher: bool,
    kind: Kind,
    exit_weights: Sequence[float] | Tensor | None,
    label_smoothing: float,
    reduction: Reduction,
) -> LossOptions:
    if js_weight is None:
        js_weight = 1 / max(exits - 1, 1)
    elif not 0 <= _constant("js_weight", js_weight) < math.inf:
        raise InputError(f"js_weight must be finite and not negative, got {js_weight}")
    if not 0 <= _constant("label_smoothing", label_smoothing) <= 1:
        raise InputError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    js_rates = _rates(temperatures)
    if js_weight == 0:
        js_rates = []
    shares_first_rate = 1.0 in js_rates
    if shares_first_rate:
        js_rates.remove(1.0)
    return LossOptions(
        [1.0, *js_rates],
        0 if shares_first_rate else 1,
        float(js_weight),
        bool(detach_teacher),
        _code("kind", kind, _KINDS),
        () if exit_weights is None else _weights(exit_weights, exits),
        float(label_smoothing),
        _code("reduction", reduction, _REDUCTIONS),
    )


def _code(name: str, value: str, codes: dict[str, int]) -> int:
    if value not in codes:
        raise InputError(f"{name} must be one of {list(codes)}, got {value!r}")
    return codes[value]


def _constant(name: str, value: float | Tensor) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise InputError(
            f'{name} gets no gradient. To learn a weight, apply it to a loss with reduction="none"'
        )
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {value!r}") from None


def _rates(temperatures: Sequence[float] | float) -> list[float]:
    if isinstance(temperatures, (int, float)):
        temperatures = (temperatures,)
    if not 1 <= len(temperatures) <= MAX_TEMPERATURES:
        raise InputError(
            f"temperatures must hold 1 to {MAX_TEMPERATURES} values, got {len(temperatures)}"
        )
    rates = []
    for temperature in temperatures:
        value = _constant("temperatures", temperature)
        if not 0 < value < math.inf:
            raise InputError(f"temperatures must be positive and finite, got {temperature}")
        rates.append(1 / value)
    # In rising order, the kernels can square one softmax to get the next.
    return sorted(rates)


def _weights(exit_weights: Sequence[float] | Tensor, exits: int) -> list[float]:
    weights = [_constant("exit_weights", weight) for weight in exit_weights]
    if len(weights) != exits:
        raise InputError(f"exit_weights must hold one value per exit, {exits}, got {len(weights)}")
    if not all(0 <= weight < math.inf for weight in weights):
        raise InputError(f"exit_weights must be finite and not negative, got {weights}")
    return weights
