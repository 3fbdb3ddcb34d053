"""TIFF decoding with tifffile: series, pyramids, planar bands, any bit depth, nodata and masks."""

import logging
import math
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.io.image_files import (
    MAX_PIXELS,
    CorruptFileError,
    ImageBuffer,
    ImageFile,
    check_size,
    get_file_path,
    open_file,
)
from edgekit.io.tiff_view import view_from_ifd

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2  # values of PhotometricInterpretation
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2  # values of ExtraSamples
_ORIENTATION_TAG, _GDAL_NODATA_TAG = 274, 42113
_LOSSLESS_COMPRESSIONS = (1, 5, 8, 32773, 32946, 50000)  # none, LZW, Deflate, PackBits, Zstandard
_MAX_SAMPLES = 4 * MAX_PIXELS
_AUXILIARY_SERIES = ("Thumbnail", "Label", "Macro")  # tifffile's names, in whole-slide images


class Ifd(NamedTuple):
    """The location of an image file directory (IFD), which holds the tags of one page."""

    offset: int = 0
    """The byte offset of the IFD from which to count, or 0 for the file's first."""
    skip_count: int = 0
    """The number of pages from that IFD to this one."""


class TiffImage(NamedTuple):
    """The location of one image in a TIFF."""

    ifds: tuple[Ifd, ...]
    """One IFD, or one per channel."""
    mask_ifd: Ifd | None = None
    is_from_tifffile: bool = False
    """Whether tifffile wrote the file. Only the first page records that."""
    raw_page: "RawPage | None" = None


class TiffHeader(NamedTuple):
    """The tags of one image."""

    size: tuple[int, int]
    """The stored (height, width)."""
    orientation: int
    nodata: float | None
    alpha: Literal["unverified", "premultiplied"] | None
    """The declared meaning of the last band, as in `Raster.alpha`."""
    is_georeferenced: bool
    needs_pillow: bool
    """Whether Pillow decodes it: it handles palettes and CMYK, and LZW without imagecodecs."""


class RawPage(NamedTuple):
    """An uncompressed grayscale page of a stack. Parsing its tags again would dominate its read."""

    header: TiffHeader
    data_offset: int
    dtype: np.dtype


def list_images(file: ImageFile) -> tuple[TiffImage, ...]:
    """List the full-resolution images of all series, without previews and pyramid levels.

    Raises:
        EdgekitError: The file is corrupt, or is a stack without an IFD per page.
    """
    if isinstance(file, ImageBuffer):  # The cache would keep its contents in memory.
        return _list_images.__wrapped__(file)
    path = get_file_path(file)
    stat = path.stat()
    return _list_images(path, stat.st_mtime_ns, stat.st_size)


def read_header(file: ImageFile, image: TiffImage) -> TiffHeader:
    """Read the tags of `image`.

    Raises:
        EdgekitError: The file is corrupt, or the image exceeds `MAX_PIXELS`.
    """
    if image.raw_page:
        header = image.raw_page.header
    else:
        with _open_page(file, image.ifds[0]) as page:
            header = _parse_header(page, image)
    check_size(file, math.prod(header.size))
    return header


def read_extent(path: Path) -> tuple[int, bool]:
    """Return the first image's number of pixels, without a limit, and whether it is a GeoTIFF."""
    with _open_tiff(path) as tiff:
        page = tiff.pages.first
        return page.imagelength * page.imagewidth, page.is_geotiff


def read_samples(file: ImageFile, image: TiffImage) -> NDArray:
    """Decode all bands of `image`, in the stored dtype and orientation.

    Returns:
        An array of shape (H, W), or (H, W, C) if there are several bands.

    Raises:
        EdgekitError: The samples are complex, too many, corrupt, or need a missing codec.
    """
    if image.raw_page:
        return _read_raw_page(file, image.raw_page)
    channels: list[NDArray] = []
    for ifd in image.ifds:
        with _open_page(file, ifd) as page:
            _check_decodable(file, page, band_count=page.samplesperpixel * len(image.ifds))
            samples = np.atleast_3d(_decode_channels_last(page))
            if channels and samples.shape[:2] != channels[0].shape[:2]:
                raise CorruptFileError.from_reason(file, "its channels differ in size")
            if page.photometric == _MIN_IS_WHITE and samples.dtype.kind == "u":
                color = samples[..., : samples.shape[2] - len(page.extrasamples)]
                np.subtract(2**page.bitspersample - 1, color, out=color)
            channels.append(samples)
    samples = np.dstack(channels)
    return samples[..., 0] if samples.shape[2] == 1 else samples


def read_valid_mask(file: ImageFile, image: TiffImage) -> NDArray[np.bool_] | None:
    """Read the mask band of `image`, from its mask IFD or from GDAL's `.msk` sidecar file.

    Returns:
        A bool array (H, W) in the stored orientation that is True at valid pixels, or None.
    """
    if image.mask_ifd is not None:
        return _read_mask(file, image.mask_ifd)
    if isinstance(file, ImageBuffer):
        return None
    sidecar = Path(f"{get_file_path(file)}.msk")
    exists = os.path.isfile(sidecar)  # noqa: PTH113 (Path.is_file raises for a too long name)
    return _read_mask(sidecar, Ifd()) if exists else None


def _read_mask(file: ImageFile, ifd: Ifd) -> NDArray[np.bool_]:
    with _open_page(file, ifd) as page:
        _check_decodable(file, page, page.samplesperpixel)
        return np.atleast_3d(_decode_channels_last(page)).all(axis=2)


def _read_raw_page(file: ImageFile, page: RawPage) -> NDArray:
    samples = np.empty(page.header.size, page.dtype)
    with open_file(file) as stream:
        stream.seek(page.data_offset)
        if stream.readinto(samples) < samples.nbytes:  # type: ignore[attr-defined]
            raise CorruptFileError.from_reason(file, "its pixel data is truncated")
    return samples.astype(page.dtype.newbyteorder("="), copy=False)


def _parse_raw_page(page: Any, ifd: Ifd) -> RawPage | None:
    """Describe `page` if it is a later page of a stack, whose samples need no decoding."""
    if not (ifd.offset and isinstance(page, tifffile.TiffPage)):
        return None
    is_gray = page.photometric == _MIN_IS_BLACK and page.axes == "YX"
    if not (is_gray and page.is_final and page.dtype is not None and page.dtype.kind in "uif"):
        return None
    if not page.dataoffsets[0] or sum(page.databytecounts) < page.nbytes:  # Sparse or corrupt.
        return None
    dtype = page.dtype.newbyteorder(page.parent.byteorder)
    return RawPage(_parse_header(page, TiffImage((ifd,))), page.dataoffsets[0], dtype)


def _parse_header(page: Any, image: TiffImage) -> TiffHeader:
    nodata = page.tags.valueof(_GDAL_NODATA_TAG)
    return TiffHeader(
        size=(page.imagelength, page.imagewidth),
        orientation=int(page.tags.valueof(_ORIENTATION_TAG, 1)),
        nodata=_parse_nodata(nodata),
        alpha=_get_alpha_type(page) if len(image.ifds) == 1 else None,
        is_georeferenced=page.is_geotiff or nodata is not None,
        needs_pillow=len(image.ifds) == 1 and _needs_pillow(page, image),
    )


def _parse_nodata(text: object) -> float | None:
    try:
        return float(str(text).replace(",", "."))
    except ValueError:  # The tag is absent, or is not a number.
        return None


def _get_alpha_type(page: Any) -> Literal["unverified", "premultiplied"] | None:
    if page.samplesperpixel not in (2, 4) or not page.extrasamples:
        return None
    if page.extrasamples[-1] == _ASSOCIATED_ALPHA:
        return "premultiplied"
    # By default, libraries declare any fourth band as unassociated alpha.
    return "unverified" if page.extrasamples[-1] == _UNASSOCIATED_ALPHA else None


def _needs_pillow(page: Any, image: TiffImage) -> bool:
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
        return True
    if page.dtype == np.bool_ and image.is_from_tifffile:
        return False  # tifffile tags every bool array as MinIsWhite, without inverting it.
    if image.ifds[0].offset and page.bitspersample == 8 and _has_lossless_codec(page):
        return False  # Pillow's libtiff would first count all pages of the stack.
    is_plain = page.axes == ("YXS" if page.photometric == _RGB else "YX") and not page.extrasamples
    return bool(is_plain and page.samplesperpixel <= 3 and page.dtype in (np.bool_, np.uint8))


def _has_lossless_codec(page: Any) -> bool:
    compression = page.compression
    return compression in _LOSSLESS_COMPRESSIONS and compression in tifffile.TIFF.DECOMPRESSORS


def _check_decodable(file: ImageFile, page: Any, band_count: int) -> None:
    if page.imagelength * page.imagewidth * band_count > _MAX_SAMPLES:
        raise EdgekitError(
            f"{file} has {band_count} bands and exceeds the limit of {_MAX_SAMPLES:,} samples. "
            "Save fewer bands, or split it into tiles."
        )
    if page.dtype is not None and page.dtype.kind == "c":
        raise EdgekitError(
            f"{file} has complex samples ({page.dtype}), which are not supported. Save their "
            "amplitude or phase as a real-valued image."
        )
    if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.imagedepth > 1:
        raise EdgekitError(
            f"{file} has an unsupported TIFF compression or volume layout. Save it as 2-D pages, "
            "with Deflate or no compression."
            + ("" if find_spec("imagecodecs") else " Or run `pip install imagecodecs`.")
        )


def _decode_channels_last(page: Any) -> NDArray:
    samples = page.asarray(maxworkers=1)
    return np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples


@lru_cache(maxsize=4096)  # Training reads the pages of all its stacks in random order.
def _list_images(path: ImageFile, *_cache_key: int) -> tuple[TiffImage, ...]:
    with _open_tiff(path) as tiff:
        _check_ifd_chain(path, tiff)
        is_from_tifffile = tiff.pages.first.software.startswith("tifffile")
        if len(tiff.pages) == 1 and not (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
            return (TiffImage((Ifd(),), None, is_from_tifffile),)
        # Parsing the series discards the tags of most pages, so read those first.
        content_ifds, mask_ifds, locations = set(), {}, []
        raw_pages: dict[tuple[int, ...], RawPage | None] = {}  # by group of IFDs
        needs_first_page = tiff.is_lsm or tiff.is_ndpi  # It determines how the others are parsed.
        for index, page in enumerate(tiff.pages):
            locations.append(Ifd(0, index) if needs_first_page or not index else Ifd(page.offset))
            if page.is_reduced:
                continue
            if page.is_mask:
                mask_ifds[index] = locations[index]
            else:
                content_ifds.add(index)
                raw_pages[(index,)] = _parse_raw_page(page, locations[index])

        groups: list[tuple[int, ...]] = []
        unassigned_ifds = set(content_ifds)
        for series in tiff.series:
            if series.is_truncated and _get_outer_shape(series) != (1,):
                raise EdgekitError(
                    f"{path} is a stack with an IFD for its first page only, which is not "
                    "supported. Save it as a regular multi-page TIFF or BigTIFF."
                )
            level_ifds = [_get_ifds(level) for level in series.levels]
            unassigned_ifds.difference_update(*level_ifds)
            if tiff.is_shaped or series.name not in _AUXILIARY_SERIES:
                groups += _group_channels(series, level_ifds[0])
        groups = [group for group in groups if content_ifds.issuperset(group)]
        groups = sorted([*groups, *((index,) for index in unassigned_ifds)]) or [(0,)]
        masks = [mask_ifds.get(group[-1] + 1) for group in groups]
        if len(groups) == 1:  # GDAL writes the mask of a single image after its overviews.
            masks = [next(iter(mask_ifds.values()), None)]
        return tuple(
            TiffImage(
                tuple(locations[index] for index in group),
                mask,
                is_from_tifffile,
                raw_pages.get(group),
            )
            for group, mask in zip(groups, masks, strict=True)
        )


def _get_ifds(series: Any) -> list[int]:
    """Return the IFDs of the series' pages, except those in SubIFDs or in other files."""
    return [page.index for page in series if page is not None and not page.is_subifd]


def _get_outer_shape(series: Any) -> tuple[int, ...]:
    """Return the dimensions that index the series' pages, or (1,) if it has one page."""
    page_count = series.size // max(series.keyframe.size, 1)
    for length in range(1, len(series.shape)):
        if page_count > 1 and math.prod(series.shape[:length]) == page_count:
            return series.shape[:length]
    return (page_count,)


def _group_channels(series: Any, ifds: list[int]) -> list[tuple[int, ...]]:
    """Group the IFDs that hold the channels of one image."""
    shape = _get_outer_shape(series)
    axis = series.axes[: len(shape)].find("C")
    if axis < 0 or math.prod(shape) != len(ifds):
        return [(index,) for index in ifds]
    grid = np.moveaxis(np.reshape(ifds, shape), axis, -1).reshape(-1, shape[axis])
    return list(map(tuple, grid.tolist()))


def _check_ifd_chain(path: ImageFile, tiff: Any) -> None:
    """Detect truncation, which tifffile only logs before it returns the reachable pages."""
    page_count = len(tiff.pages)
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    offset_bytes = tiff.filehandle.read(tiff.tiff.offsetsize)
    (next_offset,) = struct.unpack(tiff.tiff.offsetformat, offset_bytes)
    if next_offset or not page_count:
        raise CorruptFileError.from_reason(path, f"it ends after {page_count} pages")


@contextmanager
def _suppress_nodata_warning() -> Iterator[None]:
    """tifffile warns about GDAL's usual float32 nodata value, which `read_header` does parse."""
    logger, thread_id = logging.getLogger("tifffile"), threading.get_ident()

    def should_log(record: logging.LogRecord) -> bool:
        return record.thread != thread_id or "GDAL_NODATA" not in record.getMessage()

    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


@contextmanager
def _open_page(file: ImageFile, ifd: Ifd) -> Iterator[Any]:
    with _open_tiff(file, ifd.offset) as tiff:
        yield tiff.pages[ifd.skip_count]


@contextmanager
def _open_tiff(file: ImageFile, first_ifd_offset: int = 0) -> Iterator[Any]:
    with open_file(file) as stream, _suppress_nodata_warning():
        try:
            # For a classic ScanImage TIFF, tifffile would extrapolate frames that have no tags.
            flags: dict[str, Any] = {} if b"+" in stream.read(4) else {"is_scanimage": False}
            stream.seek(0)
            view = view_from_ifd(stream, first_ifd_offset)
            with tifffile.TiffFile(view, _multifile=False, **flags) as tiff:
                yield tiff
        except (EdgekitError, MemoryError):
            raise
        except Exception as error:  # Each codec has its own exception types.
            raise CorruptFileError.from_reason(file, error) from None
