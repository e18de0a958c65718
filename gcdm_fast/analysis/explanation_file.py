"""From an image file to a figure file."""

from pathlib import Path

from gcdm_fast import fields
from gcdm_fast.analysis.extra import require
from gcdm_fast.analysis.gradcam import Explanation, explain
from gcdm_fast.data import read_image
from gcdm_fast.data.preprocessing import known
from gcdm_fast.files import StrPath, check_writable, write_atomically
from gcdm_fast.models import MultiExitModel


def write_explanation(
    model: MultiExitModel,
    image: StrPath,
    out: StrPath,
    *,
    target: int | str | None = None,
    overwrite: bool = False,
) -> Explanation:
    """`explain` an image file, and draw the result in `out`: a .png, .svg or .pdf."""
    require("Grad-CAM", "captum", "matplotlib")
    suffix = fields.choice(
        "the figure's suffix", Path(out).suffix.lower(), (".png", ".svg", ".pdf")
    )
    check_writable(Path(out), overwrite)
    preprocessing = known(model.preprocessing)
    from gcdm_fast.analysis.drawing import encode
    from gcdm_fast.analysis.gradcam_plot import plot_explanation

    explanation = explain(model, preprocessing(read_image(image)), target)
    write_atomically(out, encode(plot_explanation(explanation), suffix[1:]))
    return explanation
