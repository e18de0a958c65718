"""Noticing labels that are not the model's, on which no promise of accuracy means anything."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

_LEAST_AFFECTED_SHARE = 0.1
_FEWEST_IN_A_PAIR = 3
_STANDARD_ERRORS = 3


def label_problem(labels: NDArray[np.int64], answers: NDArray[np.int64]) -> str | None:
    """From the true labels and the full model's answers."""
    right = int(np.count_nonzero(labels == answers))
    advice = "check that the labels are in the model's class order"
    if swaps := _swaps(labels, answers):
        label, answer = swaps[0]
        return (
            f"the model mostly answers {answer} where the label is {label}, and confuses "
            f"{len(swaps) - 1} more labels likewise; {advice}"
        )
    # What a model that ignores the images would get, with the same answers.
    of_label, of_answer = Counter(labels.tolist()), Counter(answers.tolist())
    chance = sum(count * of_answer[label] for label, count in of_label.items()) / len(labels)
    spread = math.sqrt(chance * (1 - chance / len(labels)))
    if right <= chance + _STANDARD_ERRORS * spread and right < len(labels) / 2 + spread:
        return (
            f"the full model's top-1 is {right / len(labels):.1%}, no better than chance; {advice}"
        )
    return None


def _swaps(labels: NDArray[np.int64], answers: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Labels and other answers that are each the other's most frequent partner, if many are."""
    pairs = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    labels_met, answers_met = set(), set()
    swaps = []
    for (label, answer), count in pairs.most_common():
        is_mutual = label not in labels_met and answer not in answers_met
        labels_met.add(label)
        answers_met.add(answer)
        agreeing = max(pairs[label, label], pairs[answer, answer])
        if is_mutual and count >= _FEWEST_IN_A_PAIR and count > 4 * agreeing:
            swaps.append((label, answer))
    affected = sum(pairs[pair] for pair in swaps)
    return swaps if len(swaps) > 1 and affected >= _LEAST_AFFECTED_SHARE * len(labels) else []
