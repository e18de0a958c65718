"""What the caller asks `accelerate` for."""

from dataclasses import dataclass
from typing import get_args

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.inference.calibration import RuleRequest, check_request, drop_for
from gcdm_fast.inference.precision import Request as PrecisionRequest

_DEFAULT_AGREEMENT = 0.98


@dataclass(frozen=True, kw_only=True)
class Request:
    max_accuracy_drop: float | None
    min_agreement: float | None
    budget: float | None
    confidence: float
    rule: RuleRequest
    precision: PrecisionRequest

    def __post_init__(self) -> None:
        given = [self.max_accuracy_drop, self.min_agreement, self.budget]
        if given.count(None) < 2:
            raise InputError("give only one of `max_accuracy_drop`, `min_agreement` and `budget`")
        if given.count(None) == len(given):
            fields.assign(self, min_agreement=_DEFAULT_AGREEMENT)
        check_request([0, 1], self.budget, self.drop, self.confidence, "geometric")
        fields.choice("rule", self.rule, get_args(RuleRequest))
        fields.choice("precision", self.precision, get_args(PrecisionRequest))

    @property
    def drop(self) -> float | None:
        """In accuracy or in agreement. None with a budget, which promises neither."""
        return drop_for(self.max_accuracy_drop, self.min_agreement)

    @property
    def needs_labels(self) -> bool:
        return self.max_accuracy_drop is not None
