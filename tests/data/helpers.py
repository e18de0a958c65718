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


def write_fashion_mnist(root, per_class=3):
    """Write noise in the files that torchvision reads Fashion-MNIST from."""
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for seed, split in enumerate(["train", "t10k"]):
        labels = np.tile(np.arange(10, dtype=np.uint8), per_class)
        pixels = np.random.default_rng(seed).integers(0, 256, (len(labels), 28, 28), np.uint8)
        for kind, values in {"images-idx3": pixels, "labels-idx1": labels}.items():
            header = np.array([0x800 + values.ndim, *values.shape], ">i4")
            (raw / f"{split}-{kind}-ubyte").write_bytes(header.tobytes() + values.tobytes())
    return root


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root
