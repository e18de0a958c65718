"""A task that a small model learns in a moment."""

import numpy as np
import pytest
import torch
from PIL import Image

from gcdm_fast.training import train
from tests.models.helpers import small_model

COLOURS = {"=1+1": (0, 0, 160), "[red]": (160, 0, 0), "pré vert": (0, 160, 0)}
QUICK = {"epochs": 2, "batch_size": 8, "learning_rate": 0.05, "device": "cpu", "progress": False}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def write_colours(root, train=12, test=3):
    """Noisy patches of colour. By default 33 train, which leaves a last batch of one."""
    random = np.random.default_rng(0)
    for split, count in {"train": train, "test": test}.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = (random.integers(0, 96, (16, 16, 3)) + colour).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root


def train_small(data, out, family="msdnet", **options):
    return train(small_model(family, num_classes=3), data, out, **QUICK | options)


def outcome(model, network, images):
    """The logits, gradients and statistics after one pass."""
    model.train().zero_grad()
    logits = network(images)
    logits.float().sin().sum().backward()
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in model.parameters()]
    return logits.detach().clone(), grads, [buffer.clone() for buffer in model.buffers()]


def relative_error(tensors, expected):
    flat, wanted = (torch.cat([t.flatten() for t in part]) for part in (tensors, expected))
    return (flat - wanted).norm() / wanted.norm()
