"""How each exit comes to its answer, and when an image leaves with it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.ops import decide, decide_step
from gcdm_fast.ops.backends import Backend
from gcdm_fast.ops.decision import SCORES, Decision, Score

RuleKind = Literal["fused", "alone", "fitted"]
RULE_KINDS = get_args(RuleKind)
# Of what the exit before handed on, and of the exit's own logits.
Mixture = tuple[float, float]

_OWN_LOGITS = 0.0, 1.0


@dataclass(frozen=True)
class ExitRule:
    """The simulation, every runtime and the export all decide by one of these.

    Attributes:
        kind: "fused" is the paper's fusion with all the exits before, and "alone" each exit's own
            answer. "fitted" decides on `s = a * s_before + b * logits`.
        score: The confidence, as in `decide`.
        weights: For "fitted", (a, b) of each exit from the second on.
        alone_from: From this exit on, each answers alone. It keeps a network's own answer.
    """

    kind: RuleKind = "fused"
    score: Score = "margin"
    weights: tuple[Mixture, ...] = ()
    alone_from: int | None = None

    def __post_init__(self) -> None:
        fields.choice("rule", self.kind, RULE_KINDS)
        fields.choice("score", self.score, SCORES)
        pairs = [fields.numbers("each exit's weights", pair) for pair in self.weights]
        if any(len(pair) != 2 for pair in pairs) or (pairs and self.kind != "fitted"):
            raise InputError('only a "fitted" rule has weights, two for each exit')
        if self.alone_from is not None and not isinstance(self.alone_from, int):
            raise InputError(f"alone_from must be an exit's number, got {self.alone_from!r}")
        fields.assign(self, weights=tuple(pairs))

    def mixture(self, exit_index: int) -> Mixture | None:
        """None where the exit fuses."""
        if self.kind == "alone" or (self.alone_from is not None and exit_index >= self.alone_from):
            return _OWN_LOGITS
        if self.kind == "fused":
            return None
        return self.weights[exit_index - 1] if 0 < exit_index <= len(self.weights) else _OWN_LOGITS

    def ends_as(self, other: "ExitRule", exits: int) -> bool:
        """Whether the two always give the same answer at the last exit."""
        ours, theirs = ([*map(rule.mixture, range(1, exits))] for rule in (self, other))
        return ours == theirs or ours[-1] == theirs[-1] == _OWN_LOGITS

    def step(
        self, exit_index: int, before: Tensor | None, logits: Tensor, backend: Backend = "auto"
    ) -> tuple[Tensor, Decision]:
        """From an exit's logits `[B, K]`: what the next exit takes as `before`, and the answer."""
        if (mixture := self.mixture(exit_index)) is None:
            return decide_step(before, logits, self.score, backend=backend)
        if mixture != _OWN_LOGITS:
            assert before is not None
            logits = torch.add(mixture[1] * logits.float(), before, alpha=mixture[0])
        elif self.kind == "fitted":
            # A runtime may use the logits' memory again.
            logits = logits.to(torch.float32, copy=True)
        return logits, decide_step(None, logits, self.score, backend=backend)[1]

    def decide(self, logits: Tensor) -> Decision:
        """Every exit's answer `[C, B]`, from logits `[C, B, K]`."""
        if self.kind == "fused" and self.alone_from is None:
            return decide(logits, self.score)
        before, decisions = None, []
        for index, exit_logits in enumerate(logits):
            before, decision = self.step(index, before, exit_logits)
            decisions.append(decision)
        return Decision(*map(torch.stack, zip(*decisions, strict=True)))

    @staticmethod
    def leaves(confidence: Any, threshold: Any) -> Any:
        """Of arrays or tensors. An image with a NaN stays."""
        return confidence >= threshold
