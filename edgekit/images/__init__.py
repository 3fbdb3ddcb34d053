"""Reading of images and prediction maps as arrays. The file formats are in `edgekit.io`."""

from typing import TYPE_CHECKING

from edgekit._utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from edgekit.images.band_fitting import fit_band_config
    from edgekit.images.bands import Bands, BandSelectionError
    from edgekit.images.channels import convert_to_display, load_channels
    from edgekit.images.maps import LoadedMap, load_map, read_map
    from edgekit.images.reading import (
        RGB,
        ImageLike,
        LoadedImage,
        compute_sensor_range,
        load_image,
        make_thumbnail,
        read_image,
        read_thumbnail,
        write_png,
    )
    from edgekit.images.scaling import (
        Map,
        SensorRange,
        SensorRangeError,
        compute_value_range,
        quantize,
        scale_bands,
    )
    from edgekit.io.image_files import (
        MAX_PIXELS,
        SUFFIXES,
        ImageFile,
        Page,
        find_files,
        find_images,
        format_page_name,
        get_file_path,
        is_hidden,
    )
    from edgekit.io.rasters import Raster, list_pages, read_image_size, read_raster

__all__ = [
    "MAX_PIXELS",
    "RGB",
    "SUFFIXES",
    "BandSelectionError",
    "Bands",
    "ImageFile",
    "ImageLike",
    "LoadedImage",
    "LoadedMap",
    "Map",
    "Page",
    "Raster",
    "SensorRange",
    "SensorRangeError",
    "compute_sensor_range",
    "compute_value_range",
    "convert_to_display",
    "find_files",
    "find_images",
    "fit_band_config",
    "format_page_name",
    "get_file_path",
    "is_hidden",
    "list_pages",
    "load_channels",
    "load_image",
    "load_map",
    "make_thumbnail",
    "quantize",
    "read_image",
    "read_image_size",
    "read_map",
    "read_raster",
    "read_thumbnail",
    "scale_bands",
    "write_png",
]

# The Metrics use only `quantize`, and must not import the file readers.
__getattr__ = make_lazy_getattr(
    __name__,
    {
        "BandSelectionError": "edgekit.images.bands",
        "Bands": "edgekit.images.bands",
        "ImageFile": "edgekit.io.image_files",
        "ImageLike": "edgekit.images.reading",
        "LoadedImage": "edgekit.images.reading",
        "LoadedMap": "edgekit.images.maps",
        "MAX_PIXELS": "edgekit.io.image_files",
        "Map": "edgekit.images.scaling",
        "Page": "edgekit.io.image_files",
        "RGB": "edgekit.images.reading",
        "Raster": "edgekit.io.rasters",
        "SUFFIXES": "edgekit.io.image_files",
        "SensorRange": "edgekit.images.scaling",
        "SensorRangeError": "edgekit.images.scaling",
        "compute_sensor_range": "edgekit.images.reading",
        "compute_value_range": "edgekit.images.scaling",
        "convert_to_display": "edgekit.images.channels",
        "find_files": "edgekit.io.image_files",
        "find_images": "edgekit.io.image_files",
        "fit_band_config": "edgekit.images.band_fitting",
        "format_page_name": "edgekit.io.image_files",
        "get_file_path": "edgekit.io.image_files",
        "is_hidden": "edgekit.io.image_files",
        "list_pages": "edgekit.io.rasters",
        "load_channels": "edgekit.images.channels",
        "load_image": "edgekit.images.reading",
        "load_map": "edgekit.images.maps",
        "make_thumbnail": "edgekit.images.reading",
        "quantize": "edgekit.images.scaling",
        "read_image": "edgekit.images.reading",
        "read_image_size": "edgekit.io.rasters",
        "read_map": "edgekit.images.maps",
        "read_raster": "edgekit.io.rasters",
        "read_thumbnail": "edgekit.images.reading",
        "scale_bands": "edgekit.images.scaling",
        "write_png": "edgekit.images.reading",
    },
)
