"""The neural rival: for each exit, an MLP that weighs the exits up to it, image by image."""

import torch
from torch import Tensor, nn

from gcdm_fast.analysis.chunks import Samples, at_labels
from gcdm_fast.exits.outcomes import decide_alone

_HIDDEN = 16
_STEPS = 100
_LEARNING_RATE = 0.03
_WEIGHT_DECAY = 0.01  # Without it, 2,500 images are overfitted by up to a point.
_LEAST_SPREAD = 1e-3
_LEAST_LIKELIHOOD = 1e-12


class MlpMixture:
    """Turns logits `[C, B, K]` into mixed probabilities of the same shape.

    The MLPs read how sure each exit is, not which class it names. So their size does not depend
    on K, and a few thousand validation images are enough to fit them.
    """

    def __init__(self, validation: Samples) -> None:
        def read(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            probabilities = logits.softmax(-1)
            return _sureness(logits, probabilities), at_labels(probabilities, labels).float()

        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            sureness, likelihood = validation.map(read)
            counts = range(2, validation.exits + 1)
            self._gates = [_fit(sureness[:count], likelihood[:count]) for count in counts]

    def __call__(self, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(-1)
        sureness = _sureness(logits, probabilities)
        mixed = [probabilities[0]]
        for count, gate in enumerate(self._gates, 2):
            weights = gate.to(logits.device)(sureness[:count])
            mixed.append((weights[..., None] * probabilities[:count]).sum(0))
        return torch.stack(mixed)


class _Gate(nn.Module):
    """Weights `[c, B]` that sum to 1, from the sureness `[c, B, F]` of c exits."""

    mean: Tensor
    spread: Tensor

    def __init__(self, sureness: Tensor) -> None:
        super().__init__()
        exits, _, features = sureness.shape
        mean = sureness.mean(1, keepdim=True).nan_to_num()
        spread = (sureness - mean).square().mean(1, keepdim=True).sqrt().nan_to_num()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread.clamp(min=_LEAST_SPREAD))
        output = nn.Linear(_HIDDEN, exits)
        # It starts as the plain average.
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.layers = nn.Sequential(nn.Linear(exits * features, _HIDDEN), nn.Tanh(), output)

    def forward(self, sureness: Tensor) -> Tensor:
        inputs = ((sureness - self.mean) / self.spread).transpose(0, 1).flatten(1)
        weights: Tensor = self.layers(inputs).T.softmax(0)
        return weights


def _sureness(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Each exit's top probability, the norm of its probabilities, and its uncertainty."""
    features = probabilities.amax(-1), probabilities.norm(dim=-1), decide_alone(logits).uncertainty
    return torch.stack(features, dim=-1).float()


def _fit(sureness: Tensor, likelihood: Tensor) -> _Gate:
    """Maximise the mixture's likelihood, given each exit's probability `[c, N]` of the truth."""
    usable = sureness.isfinite().all(-1).all(0)
    sureness, likelihood = sureness[:, usable], likelihood[:, usable]
    gate = _Gate(sureness).float()
    optimizer = torch.optim.Adam(gate.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    for _ in range(_STEPS if usable.any() else 0):
        optimizer.zero_grad()
        mixture = (gate(sureness) * likelihood).sum(0)
        (-(mixture + _LEAST_LIKELIHOOD).log().mean()).backward()
        optimizer.step()
    return gate.requires_grad_(False)
