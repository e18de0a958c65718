import numpy as np
from PIL import Image


def noise_image(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def write_classes(root, counts, side=16):
    """Write `counts[name]` distinct images into each `root/name`."""
    seeds = iter(range(sum(counts.values())))
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            noise_image(side, side, next(seeds)).save(root / name / f"{index:02}.png")
    return root
