"""Accuracy by exit and by budget, with and without fusion."""

from dataclasses import dataclass

from torch import Tensor, nn

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.inference.curve import BudgetPoint, budget_curve
from gcdm_fast.inference.loaders import Loader, labelled_logits, with_multi_exit_model
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.tally import ClassEvaluation, Tally
from gcdm_fast.models import count_macs
from gcdm_fast.ops.decision import Score


@dataclass(frozen=True)
class CurveEvaluation(ClassEvaluation):
    """With the budget curves too: each exit deciding alone, and fused."""

    plain_curve: list[BudgetPoint]
    fused_curve: list[BudgetPoint]


def evaluate(
    model: nn.Module,
    loader: Loader,
    *,
    curve: bool = False,
    held_out: Loader | None = None,
    score: Score = "margin",
) -> ClassEvaluation:
    """Score (images, labels) batches on the model's device. The model is left as it was.

    Of tied classes the lowest index wins, and an answer with a NaN counts as wrong. With `curve`
    or `held_out`, the result is a `CurveEvaluation`, whose curves `budget_curve` makes with this
    `score`. They take ten bytes for each image and exit; all else runs in constant memory.
    """
    model, loader = with_multi_exit_model(model, loader)
    runtimes = Runtimes(model)
    curve = curve or held_out is not None
    scored, tally = [], Tally(model.num_exits, model.num_classes, runtimes.device)
    for logits, labels in labelled_logits(runtimes, loader):
        tally.add(logits, labels)
        if curve:
            scored.append(_plain_and_fused(logits, labels, score))
    result = tally.by_class()
    if not curve:
        return result
    batches = () if held_out is None else labelled_logits(runtimes, held_out)
    fitting = [_plain_and_fused(*batch, score) for batch in batches]
    macs = count_macs(model)

    def curve_of(way: int) -> list[BudgetPoint]:
        set_on = Outcomes.join([pair[way] for pair in fitting]) if fitting else None
        return budget_curve(Outcomes.join([pair[way] for pair in scored]), macs, set_on)

    return CurveEvaluation(**vars(result), plain_curve=curve_of(0), fused_curve=curve_of(1))


def _plain_and_fused(logits: Tensor, labels: Tensor, score: Score) -> list[Outcomes]:
    return [Outcomes.from_logits(logits, labels, score, fused=fused) for fused in (False, True)]
