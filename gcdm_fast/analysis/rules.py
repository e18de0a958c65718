"""Every way of answering at an exit: alone, by CDM, and by the rivals of the paper's Table 4."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.analysis.chunks import Logits, Samples, Validation, at_labels
from gcdm_fast.analysis.mlp import MlpMixture
from gcdm_fast.analysis.products import PRODUCTS, product_steps
from gcdm_fast.errors import InputError
from gcdm_fast.exits.outcomes import Outcomes, decide_alone
from gcdm_fast.exits.thresholds import ALWAYS
from gcdm_fast.ops import decide
from gcdm_fast.ops.decision import Score

# From logits [C, B, K] to each exit's label and confidence [C, B], and anything after them.
Rule = Callable[[Tensor], Sequence[Tensor]]

RULE_TITLES = {
    "plain": "No fusion",
    "cdm": "CDM",
    "average": "Average",
    "weighted_average": "Weighted average",
    "vote": "Vote",
    "mlp": "MLP",
    "dempster": "Dempster",
    "no_balance": "CDM, no balance",
    "no_attention": "CDM, no attention",
}
RULES = tuple(RULE_TITLES)


def by_margin(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The class with the most of non-negative `scores` `[..., K]`, and its lead over the next."""
    scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    # NumPy's argmax is vectorised, and torch's is not.
    label = torch.as_tensor(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    return label, at_labels(scores, label) - scores.scatter(-1, label[..., None], 0).amax(-1)


def _average(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean probabilities of the exits up to each."""
    weights = torch.ones(len(logits)) if weights is None else weights
    weights = weights.to(logits)[:, None, None]
    return _running_total(logits.softmax(-1).mul_(weights)).div_(weights.cumsum(0))


def _vote(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean probability, being under one vote, settles only ties, of labels and confidences."""
    votes = torch.zeros_like(logits).scatter_(-1, decide_alone(logits).label[..., None], 1)
    return by_margin(_running_total(votes).add_(_average(logits)))


def _running_total(values: Tensor) -> Tensor:
    """In place, and several times as fast as `cumsum` over the exits."""
    for index in range(1, len(values)):
        values[index] += values[index - 1]
    return values


def _product(logits: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """The confidence is the log of the margin, which ranks samples as the margin would."""
    labels, confidences = [], []
    for step in product_steps(logits, rule):
        label, margin = by_margin(step.share)
        labels.append(label)
        confidences.append((margin.log() + step.log_total[:, 0]).clamp(min=ALWAYS))
    return torch.stack(labels), torch.stack(confidences)


def _fit_weighted_average(validation: Samples) -> Rule:
    hits = torch.from_numpy(outcomes_of(validation, decide_alone).correct).sum(1)
    # Exits that are never right are averaged equally.
    weights = hits.float().clamp(min=1e-6)
    return lambda logits: by_margin(_average(logits, weights))


def _fit_mlp(validation: Samples) -> Rule:
    mixture = MlpMixture(validation)
    return lambda logits: by_margin(mixture(logits))


FITTERS: dict[str, Callable[[Samples], Rule]] = {
    "weighted_average": _fit_weighted_average,
    "mlp": _fit_mlp,
}


def make_rule(rule: str | Rule, validation: Samples | None, score: Score) -> Rule:
    if callable(rule):
        return rule
    if fields.choice("rule", rule, RULES) in FITTERS:
        if validation is None:
            raise InputError(f"the rule {rule} is fitted, so it needs validation=(logits, labels)")
        return FITTERS[rule](validation)
    fixed: dict[str, Rule] = {
        "plain": partial(decide_alone, score=score),
        "cdm": partial(decide, score=score),
        "average": lambda logits: by_margin(_average(logits)),
        "vote": _vote,
        **{name: partial(_product, rule=name) for name in PRODUCTS},
    }
    return fixed[rule]


def fusion_rule(name: str, validation: Validation | None = None, score: Score = "margin") -> Rule:
    """One of `RULES`, as a function from logits `[C, B, K]` to labels and confidences `[C, B]`.

    Its results are on the CPU. "weighted_average" and "mlp" are fitted here, on `validation`:
    held-out (logits, labels). `score` is the confidence of "plain" and "cdm"; that of the others
    is their margin, or for those of `log_evidence` its log.
    """
    rule = make_rule(name, None if validation is None else Samples.of(*validation), score)

    def answer(logits: Logits) -> list[Tensor]:
        return answers_of(Samples.unlabelled(logits), rule)

    return answer


def answers_of(samples: Samples, rule: Rule) -> list[Tensor]:
    def answer(logits: Tensor, labels: Tensor) -> Sequence[Tensor]:
        answers = rule(logits)[:2]
        if [field.shape for field in answers] != [logits.shape[:2]] * 2:
            raise InputError("a rule must return labels and confidences, each [exits, batch]")
        return answers

    return samples.map(answer)


def outcomes_of(samples: Samples, rule: Rule) -> Outcomes:
    label, confidence = answers_of(samples, rule)
    return Outcomes.from_answers(label, confidence, samples.labels)
