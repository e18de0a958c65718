"""Small models, and checkpoints in the authors' layout."""

import gzip
import json
import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from gcdm_fast.models import create_model

DATA = Path(__file__).parent / "data"
_SMALL = {"channels": 4, "growth": 4, "head_channels": 8, "num_classes": 7, "image_size": 16}
_SMALL_PRESETS = {
    "msdnet": ("msdnet_cifar_tiny", {"layers_per_block": [1, 1, 1]}),
    "ranet": ("ranet_c1_even", {"layers_per_block": [2, 1, 1, 2, 1, 1]}),
}
FAMILIES = list(_SMALL_PRESETS)


def small_model(family="msdnet", **overrides):
    """An eval-mode model whose BatchNorm statistics fit its features, as after training."""
    torch.manual_seed(0)
    preset, layers = _SMALL_PRESETS[family]
    model = create_model(preset, **(_SMALL | layers | overrides))
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1
            norm.bias.normal_(mean=0.3, std=0.1)
        model(images_for(model, batch=8))
        for norm in norms:
            norm.momentum = 0.1
            norm.running_var += 0.1
    return model.eval()


def images_for(model, batch=2):
    return torch.randn(batch, *model.input_shape, generator=torch.Generator().manual_seed(1))


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def normal_draws(name, shape):
    """Standard normal values that depend only on the name, as in the golden runs."""
    generator = np.random.RandomState(seed=zlib.crc32(name.encode()))
    return torch.from_numpy(generator.standard_normal(math.prod(shape))).float().view(shape)


@cache
def _authors_layouts():
    with gzip.open(DATA / "authors_keys.json.gz") as file:
        return json.load(file)


def authors_state(preset, classes=None):
    """The golden runs' seeded weights, under the authors' keys."""
    state = {}
    for key, shape in _authors_layouts()[preset].items():
        draws = normal_draws(key, [classes, *shape[1:]] if classes and ".linear." in key else shape)
        match key.rpartition(".")[2]:
            case "num_batches_tracked":
                state[key] = torch.zeros((), dtype=torch.int64)
            case "weight" if draws.ndim > 1:
                state[key] = draws.mul_(math.sqrt(1.5 / draws[0].numel()))
            case "weight" | "running_var":
                state[key] = draws.abs() * 0.1 + 1
            case _:
                state[key] = draws * 0.1
    return state


def write_authors_checkpoint(path, preset="msdnet_cifar_tiny", classes=None):
    state = {f"module.{key}": value for key, value in authors_state(preset, classes).items()}
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    content = {"epoch": 3, "state_dict": state, "best_prec1": torch.tensor(61.0)}
    torch.save(content | {"optimizer": optimizer}, path)
    return path
