"""From image files to batches of model input."""

from gcdm_fast.data.folders import ClassFolders, read_class_names
from gcdm_fast.data.images import MAX_PIXELS, read_image
from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.data.listing import find_images
from gcdm_fast.data.loader import ImageLoader
from gcdm_fast.data.named import NAMED_DATA_SETS
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.data.sources import (
    has_test_set,
    open_calibration_set,
    open_test_set,
    open_training_set,
    open_validation_set,
)
from gcdm_fast.data.split import SplitRecord, hold_out
from gcdm_fast.data.tree import find_test_folder

__all__ = [
    "MAX_PIXELS",
    "NAMED_DATA_SETS",
    "ClassFolders",
    "ImageLoader",
    "LabelledImages",
    "Preprocessing",
    "SplitRecord",
    "find_images",
    "find_test_folder",
    "has_test_set",
    "hold_out",
    "open_calibration_set",
    "open_test_set",
    "open_training_set",
    "open_validation_set",
    "read_class_names",
    "read_image",
]
