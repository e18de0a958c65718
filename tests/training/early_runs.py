"""The runs in `data/` were begun by these calls under format 1, and stopped after one step."""

import numpy as np
import timm
from PIL import Image

from gcdm_fast.models import attach_exits
from gcdm_fast.training import train
from tests.models.helpers import small_model


def write_numbered(root):
    """Uncompressed, so that the files' bytes are the same everywhere."""
    for name in (1, 2, 10):
        (root / str(name)).mkdir(parents=True)
        for index in range(6):
            pixels = np.arange(16 * 16 * 3).reshape(16, 16, 3) * (index + 1) % 50 + 20 * name
            Image.fromarray(pixels.astype(np.uint8)).save(root / str(name) / f"{index}.ppm")
    return root


def train_early(kind, data, out, **options):
    model = small_model(num_classes=3)
    if kind == "attached":
        backbone = timm.create_model("mobilenetv3_small_050")
        model = attach_exits(backbone, ["blocks.0", "blocks.1"], 3, freeze=True, image_size=16)
    return train(model, data, out, epochs=2, batch_size=5, device="cpu", progress=False, **options)
