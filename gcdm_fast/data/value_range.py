"""One range of values for a whole data set, so that a darker image stays darker."""

from gcdm_fast.data.depth import Range, range_to_show, values_behind
from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.data.loader import default_workers, read_ahead

_GLANCED_AT, _MOST_MEASURED = 16, 2000


def measure_value_range(images: LabelledImages, usual: Range | None = None) -> Range | None:
    """Of the images with more than 8 bits. `usual`, by default their type's, is kept if it fits."""

    def ranges_of(index: int) -> tuple[Range, Range] | None:
        deep = values_behind(images.read(index))
        return deep and (deep.extent(), deep.nominal)

    def measure(count: int) -> list[tuple[Range, Range]]:
        spread = range(0, len(images), -(-len(images) // count))
        return list(filter(None, read_ahead(ranges_of, spread, default_workers())))

    if not measure(_GLANCED_AT):
        return usual
    extents, nominals = zip(*measure(_MOST_MEASURED) or measure(_GLANCED_AT), strict=True)
    extent = min(low for low, _ in extents), max(high for _, high in extents)
    return range_to_show(extent, usual or max(nominals))
