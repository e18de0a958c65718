"""The figure of an explanation."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from gcdm_fast.analysis.drawing import legible, shortened, styled
from gcdm_fast.analysis.gradcam import Explanation

_MOST_COLUMNS = 8
_INCHES = 1.6


@styled
def plot_explanation(explanation: Explanation) -> Figure:
    """The picture, then a column for each exit and for their fusion: Grad-CAM over Guided."""
    views = [*explanation.exits, explanation.fused]
    bands = math.ceil(len(views) / _MOST_COLUMNS)
    columns = math.ceil(len(views) / bands)
    figure = Figure((_INCHES * (columns + 1) + 0.3, bands * (2 * _INCHES + 0.4)))
    grid = figure.add_gridspec(2 * bands, columns + 1)
    _show(figure.add_subplot(grid[:, 0]), explanation.picture).set_title("Image")
    for index, view in enumerate(views):
        band, column = divmod(index, columns)
        above, below = (figure.add_subplot(grid[2 * band + row, column + 1]) for row in (0, 1))
        _show(above, explanation.picture.mean(0, keepdim=True))
        above.imshow(view.grad_cam.numpy(), cmap="turbo", vmin=0, vmax=1, alpha=0.55)
        heading = "Fused" if view.exit is None else f"Exit {view.exit + 1}"
        above.set_title(
            f"{heading}: {view.probability:.0%}\n{shortened(legible(view.class_name), 19)}",
            fontsize=9,
            fontweight="bold" if view.exit is None else "normal",
        )
        # A few pixels dwarf the rest, so the contrast is set by their spread.
        guided = view.guided_grad_cam
        _show(below, 0.5 + 0.15 * guided / guided.square().mean().sqrt().clamp(min=1e-12))
        if not column:
            above.set_ylabel("Grad-CAM")
            below.set_ylabel("Guided Grad-CAM")
    return figure


def _show(axes: Axes, picture: Tensor) -> Axes:
    pixels = picture.permute(1, 2, 0) if len(picture) == 3 else picture.mean(0)
    axes.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
    return axes
