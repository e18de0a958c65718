"""Images with more than 8 bits in a channel, which Pillow's `convert` would clip or cut."""

import re
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

Range = tuple[float, float]

_UNSIGNED, _SIGNED, _WHITE_IS_ZERO = 1, 2, 0  # Values of TIFF's tags.
# Mapping software marks a missing value with float32's extreme.
_NO_DATA = 1e30
# Values that fill less of their type's range than this have a range of their own.
_LEAST_FILL = 1 / 4
# A thousandth of the pixels may widen the range by this factor, and no more.
_WIDEST_OUTLIERS = 16
_ATTRIBUTE = "_gcdm_deep"


class DeepValues(NamedTuple):
    """An image's own `values`, the `nominal` range of their type, and where it is `clear`."""

    values: NDArray[np.float32]
    nominal: Range
    clear: NDArray[np.bool_] | None = None

    def extent(self) -> Range:
        """From the least to the greatest value that matters."""
        counts = np.abs(self.values) < _NO_DATA
        values = self.values[counts if self.clear is None else counts & ~self.clear]
        if not values.size:
            return self.nominal
        least, low, high, greatest = np.quantile(values, [0, 0.001, 0.999, 1]).tolist()
        has_outliers = 0 < _WIDEST_OUTLIERS * (high - low) < greatest - least
        return (low, high) if has_outliers else (least, greatest)

    def picture(self, shown: Range | None = None) -> Image.Image:
        """In 8-bit RGB, with the range `shown` from black to white. By default it is its own."""
        black, white = shown or range_to_show(self.extent(), self.nominal)
        levels = (np.nan_to_num(self.values, nan=black).clip(black, white) - black) / (
            white - black
        )
        if self.clear is not None:
            levels[self.clear] = 1
        picture = Image.fromarray((255 * levels).round().astype(np.uint8)).convert("RGB")
        # Not in `info`, which a crop or a turn of the picture would inherit.
        setattr(picture, _ATTRIBUTE, self)
        return picture


def values_behind(picture: Image.Image) -> DeepValues | None:
    return getattr(picture, _ATTRIBUTE, None)


def range_to_show(extent: Range, usual: Range) -> Range:
    """The `usual` range, unless values of this extent would be clipped or faint in it."""
    (low, high), (black, white) = extent, usual
    fits = black <= low and high <= white and high - low >= _LEAST_FILL * (white - black)
    return usual if fits or low == high else extent


def grey_values(image: Image.Image, tags: Any) -> DeepValues | None:
    """Of a decoded image with these TIFF tags, or None if it is not deep grey."""
    bits, kind = tags.get(BITSPERSAMPLE, (16,))[0], tags.get(SAMPLEFORMAT, (_UNSIGNED,))[0]
    is_signed_byte = image.mode == "L" and kind == _SIGNED
    if not (image.mode.startswith(("I", "F")) or is_signed_byte):
        return None
    stored = np.asarray(image)
    if is_signed_byte or (bits == 32 and kind == _UNSIGNED):  # Pillow takes each for the other.
        stored = stored.view(np.int8 if is_signed_byte else np.uint32)
    white = 1 if image.mode == "F" else 2 ** min(bits - (kind == _SIGNED), 16) - 1
    values = stored.astype(np.float32)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        values = white - values
    clear = stored == image.info["transparency"] if "transparency" in image.info else None
    return DeepValues(values, (0, white), clear)


def tiles_of_low_bytes(image: ImageFile.ImageFile) -> list[Any]:
    """Of 16-bit colour Pillow decodes the high bytes. With these tiles, it decodes the low ones.

    They are empty for any other image.
    """
    tiles: list[Any] = []
    for tile in image.tile:
        arguments: Any = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        found = re.fullmatch("RGB;16([BLN])", str(arguments[0])) if arguments else None
        if not found:
            return []
        order = sys.byteorder[0].upper() if found[1] == "N" else found[1]
        switched = "RGB;16L" if order == "B" else "RGB;16B"
        is_bare = isinstance(tile.args, str)
        tiles.append(tile._replace(args=switched if is_bare else (switched, *arguments[1:])))
    return tiles
