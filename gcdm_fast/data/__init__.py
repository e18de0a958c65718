"""From image files to batches of model input."""

from gcdm_fast.data.folders import ClassFolders, find_images, find_test_folder, read_class_names
from gcdm_fast.data.images import MAX_PIXELS, read_image
from gcdm_fast.data.loader import ImageLoader
from gcdm_fast.data.preprocessing import Preprocessing

__all__ = [
    "MAX_PIXELS",
    "ClassFolders",
    "ImageLoader",
    "Preprocessing",
    "find_images",
    "find_test_folder",
    "read_class_names",
    "read_image",
]
