"""Reading an image file as the picture that a viewer shows."""

from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gcdm_fast.files import StrPath

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)


def read_image(path: StrPath) -> Image.Image:
    """Decode a file to 8-bit RGB: upright, and on white where it is transparent.

    The format is taken from the content. A file that is not a whole image of at most `MAX_PIXELS`
    pixels raises a `ValueError` that names it.
    """
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            image.load()
            with suppress(Exception):  # A viewer still shows a picture whose EXIF is damaged.
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    # Pillow's decoders report damage with many exception types, SyntaxError among them.
    except Exception as error:
        if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
            reason = too_large
        elif isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or not in a supported format"
        else:
            reason = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"cannot read the image {path}: {reason}") from error


@cache
def _formats() -> tuple[str, ...]:
    """The decoders to try. Not all of Pillow's: the one for EPS runs an outside program."""
    decoders = Image.registered_extensions()
    return tuple(sorted({decoders[suffix] for suffix in IMAGE_SUFFIXES & decoders.keys()}))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or floating-point grey, which Pillow's `convert` would clip instead."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    grey = np.nan_to_num(values.astype(np.float32)).clip(0, white) * (255 / white)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.round().astype(np.uint8))
