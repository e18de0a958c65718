"""Reading an image file as the picture that a viewer shows."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gcdm_fast.data.depth import DeepValues, grey_values, tiles_of_low_bytes
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"}
    | {".heic", ".heif", ".j2k", ".jp2", ".jpe", ".jpf", ".jpx", ".tif", ".tiff", ".webp"}
)
# In grey levels. A drawing with less contrast than this on white is as good as blank there.
_FAINT = 32


def read_image(path: StrPath) -> Image.Image:
    """Decode a file to 8-bit RGB: upright, and on white or black where it is transparent.

    The format is taken from the content. A file that is not a whole image of at most `MAX_PIXELS`
    pixels raises a `ValueError` that names it.
    """
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            tags, low_tiles = getattr(image, "tag_v2", {}), tiles_of_low_bytes(image)
            _decode(image)
            if not low_tiles or image.has_transparency_data:
                deep = grey_values(image, tags)
                return deep.picture() if deep else _to_rgb(image)
        with Image.open(path, formats=_formats()) as low:
            low.tile = low_tiles
            _decode(low)
            values = 256 * np.asarray(image, np.float32) + np.asarray(low)
        return DeepValues(values, (0, 65535)).picture()
    # Pillow's decoders report damage with many exception types, SyntaxError among them.
    except Exception as error:
        if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
            reason = too_large
        elif isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or not in a supported format"
        else:
            reason = getattr(error, "strerror", None) or str(error)
        raise InputError(f"cannot read the image {path}: {reason}") from error


@cache
def _formats() -> tuple[str, ...]:
    """The decoders to try. Not all of Pillow's: the one for EPS runs an outside program."""
    with suppress(ImportError):  # Without it, a HEIC file gets an error of its own.
        from pi_heif import register_heif_opener

        register_heif_opener()
    decoders = Image.registered_extensions()
    return tuple(sorted({decoders[suffix] for suffix in IMAGE_SUFFIXES & decoders.keys()}))


def _decode(image: Image.Image) -> None:
    image.load()
    with suppress(Exception):  # A viewer still shows a picture whose EXIF is damaged.
        ImageOps.exif_transpose(image, in_place=True)


def _to_rgb(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    on_white = _on("white", image)
    if _contrast(on_white) >= _FAINT:
        return on_white
    on_black = _on("black", image)
    return on_black if _contrast(on_black) >= _FAINT else on_white


def _on(colour: str, image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")


def _contrast(image: Image.Image) -> int:
    extrema: Any = image.getextrema()
    return int(max(high - low for low, high in extrema))
