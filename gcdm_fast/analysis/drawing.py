"""The figures' common look, and their encoding."""

import functools
import io
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A class may be called $x$.
    "svg.fonttype": "none",  # The viewer's fonts cover more scripts than matplotlib's own.
    "svg.hashsalt": "gcdm_fast",
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 3.5,
}


def styled[**P, T](draw: Callable[P, T]) -> Callable[P, T]:
    """Draw in our style, whatever the caller's settings, and leave those as they were."""

    @functools.wraps(draw)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        context: AbstractContextManager[None] = style.context(["default", _STYLE])
        with context:
            return draw(*args, **kwargs)

    return run


@styled
def encode(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        undated = {"Date": None} if file_format == "svg" else None
        figure.savefig(content, format=file_format, dpi=150, metadata=undated)
    return content.getvalue()


def shortened(text: str, width: int) -> str:
    """Cut in the middle, since names often differ only at one end."""
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[-half:]}"


def legible(text: str) -> str:
    """Without the control characters and stray surrogates that SVG and UTF-8 cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
