import numpy as np
import pytest
from PIL import Image, ImageDraw

from gcdm_fast.data import ClassFolders
from gcdm_fast.data.mirroring import mirror_safe_labels

SHAPES = {
    "right": [(-1, -1), (1, 0), (-1, 1)],
    "left": [(1, -1), (-1, 0), (1, 1)],
    "up": [(-1, 1), (0, -1), (1, 1)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
}


def draw_classes(root, names, count, seed):
    """Shapes of any colour, size and place, on noise."""
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir()
        for index in range(count):
            image = Image.fromarray(random.integers(0, 64, (48, 48, 3), dtype=np.uint8))
            corners = random.uniform(6, 14) * np.array(SHAPES[name]) + random.uniform(14, 34, 2)
            colour = tuple(random.integers(128, 256, 3).tolist())
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), colour)
            image.save(root / name / f"{index}.bmp")
    return ClassFolders(root)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("names", "count", "safe"),
    [
        (["left", "right"], 20, set()),
        (["left", "right", "square", "up"], 40, set()),
        (["square", "up"], 60, {0, 1}),
        (["square", "up"], 5, set()),
    ],
)
def test_only_classes_measured_to_have_no_direction_are_safe(tmp_path, seed, names, count, safe):
    assert mirror_safe_labels(draw_classes(tmp_path, names, count, seed)) == safe
