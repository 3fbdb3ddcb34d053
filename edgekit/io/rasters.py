"""Decoding of image files to rasters, which keep all their bands and their bit depth."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from edgekit.errors import EdgekitError
from edgekit.io.animations import read_frame
from edgekit.io.image_files import (
    CAMERA_RAW,
    SIGNATURE_LENGTH,
    SUPPORTED_FORMATS,
    CorruptFileError,
    ImageBuffer,
    ImageFile,
    Page,
    SceneWindow,
    detect_format,
    get_file_path,
    get_full_suffix,
    get_unsupported_format,
    open_file,
)
from edgekit.io.pillow import open_image, wrap_decoder_errors
from edgekit.io.raster import Raster
from edgekit.io.tiff_view import view_from_ifd

if TYPE_CHECKING:
    from edgekit.io.tiff import TiffImage

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

_HIGH_DEPTH_MODES = ("I", "F")  # prefixes of Pillow's grayscale modes with more than 8 bits
_ANIMATED_FORMATS = ("GIF", "WEBP", "AVIF", "PNG")
_HEADER_LENGTH = 4096


def list_pages(path: Path) -> list[ImageFile]:
    """List the images in a file.

    Returns:
        A `Page` per image of a multi-page TIFF or an animation. For a file that has one image or
        cannot be read, `[path]`.
    """
    page_count = 1
    with suppress(EdgekitError), _open_stream(path) as stream:
        header = _read_prefix(stream, _HEADER_LENGTH)
        image_format = detect_format(header)
        if image_format == "TIFF":
            from edgekit.io import tiff

            page_count = len(tiff.list_images(path))
        elif _can_have_frames(path, image_format, header):
            with open_image(stream, path) as image:
                page_count = _count_frames(path, image)
    return [Page(path, index) for index in range(page_count)] if page_count > 1 else [path]


def read_raster(file: ImageFile) -> Raster:
    """Decode an image file and apply its EXIF orientation.

    Raises:
        EdgekitError: The file is missing, corrupt, unsupported or too large, or `file` is the path
            of a file with several pages.
    """
    if _needs_gdal(file):
        from edgekit.io.scenes.reading import read_scene_raster

        return read_scene_raster(file)
    with _open_stream(file) as stream:
        if tiff_image := _find_tiff_image(file, stream):
            return _read_tiff(file, stream, tiff_image)
        with _open_frame(file, stream) as image:
            if _is_animation_frame(file, image):
                raster = read_frame(file, convert_to_raster)
                return raster._replace(is_lossy=_is_lossy(image, stream))
            if _has_16_bit_color(image):
                pixels = _decode_16_bit_color(file, stream)
                return Raster(
                    apply_orientation(pixels, _get_header_orientation(image)),
                    format=image.format,
                    alpha="straight" if pixels.shape[2] == 4 else None,
                )
            return convert_to_raster(image)._replace(is_lossy=_is_lossy(image, stream))


def read_image_size(file: ImageFile) -> tuple[int, int]:
    """Read the displayed (height, width) from the header, without decoding the pixels."""
    size, orientation = _read_geometry(file)
    return size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size


def read_orientation(file: ImageFile) -> int:
    """Read the EXIF orientation from the header: 1 (no transform, the default) to 8."""
    orientation = _read_geometry(file)[1]
    return orientation if orientation in range(1, 9) else 1


def apply_orientation(pixels: NDArray, orientation: int) -> NDArray:
    """Transform stored `pixels` (H, W, ...) to the displayed layout of an EXIF `orientation`."""
    if orientation not in range(2, 9):
        return pixels
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


@contextmanager
def open_plain_image(file: ImageFile) -> Iterator[Image.Image | None]:
    """Open an opaque 8-bit grayscale or RGB image without decoding it. Yield None for others."""
    with _open_stream(file) as stream:
        if _needs_gdal(file) or _find_tiff_image(file, stream):
            yield None
            return
        with _open_frame(file, stream) as image:
            is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
            is_plain = is_plain and not _is_animation_frame(file, image)
            yield image if is_plain and not _has_16_bit_color(image) else None


def convert_to_raster(image: Image.Image) -> Raster:
    """Decode a PIL image to grayscale, palette indices, RGB or RGBA, in its displayed layout."""
    image.load()
    image_format = image.format
    # `ImageOps.exif_transpose` rewrites the other tags, and fails on some cameras' invalid ones.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode.startswith(_HIGH_DEPTH_MODES):
        pixels = np.array(image)
        if image.mode == "I" and image_format in ("PNG", "PPM"):
            pixels = pixels.astype(np.uint16)
        return Raster(apply_orientation(pixels, orientation), format=image_format)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _apply_cmyk_profile(image, profile)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    palette = None
    if image.mode == "P":
        all_indices = image.crop((0, 0, 256, 1))
        all_indices.putdata(range(256))
        palette = np.array(all_indices.convert(mode))[0]
    elif image.mode != mode:
        image = image.convert(mode)
    raster = Raster(apply_orientation(np.array(image), orientation), palette, image_format)
    if mode != "RGBA":
        return raster
    return raster._replace(alpha="unverified" if image_format == "TIFF" else "straight")


@contextmanager
def _open_stream(file: ImageFile) -> Iterator[BinaryIO]:
    # Given a path instead of a stream, Pillow memory-maps the file and corrupts a rotated TIFF.
    path = get_file_path(file)
    with wrap_decoder_errors(file), open_file(file) as stream:
        try:
            # Most raw formats are TIFF containers, whose first image is only a preview.
            is_raw = get_unsupported_format(path) == CAMERA_RAW
            if is_raw and detect_format(_read_prefix(stream, SIGNATURE_LENGTH)) == "TIFF":
                raise UnidentifiedImageError
            yield stream
        except UnidentifiedImageError:
            reason = _describe_unknown_format(path, stream)
            raise EdgekitError(f"Cannot read {file}: {reason}") from None


def _needs_gdal(file: ImageFile) -> TypeGuard[Path | SceneWindow]:
    is_vrt = isinstance(file, Path) and file.suffix.lower() == ".vrt"
    return is_vrt or isinstance(file, SceneWindow)


def _read_prefix(stream: BinaryIO, length: int) -> bytes:
    stream.seek(0)
    prefix = stream.read(length)
    stream.seek(0)
    return prefix


def _describe_unknown_format(path: Path, stream: BinaryIO) -> str:
    import mimetypes

    if not _read_prefix(stream, 1):
        return "it is empty. Copy or save it again."
    if image_format := get_unsupported_format(path):
        return (
            f"{image_format} files ({get_full_suffix(path)}) are not supported. Convert it to "
            f"{SUPPORTED_FORMATS}, with one file or TIFF page per 2-D image."
        )
    if (mimetypes.guess_type(path.name)[0] or "").startswith("video/"):
        return "it is a video. In Python, `edgekit.io.video.read_frames` yields its frames."
    return f"it is not a {SUPPORTED_FORMATS} image. Convert it to one of these formats."


def _find_tiff_image(file: ImageFile, stream: BinaryIO) -> "TiffImage | None":
    """Locate `file` within its TIFF, or return None for another format."""
    if detect_format(_read_prefix(stream, SIGNATURE_LENGTH)) != "TIFF":
        return None
    from edgekit.io import tiff

    images = tiff.list_images(file)
    return images[_get_page_index(file, len(images))]


def _read_tiff(file: ImageFile, stream: BinaryIO, image: "TiffImage") -> Raster:
    from edgekit.io import tiff

    header = tiff.read_header(file, image)
    if header.needs_pillow:
        offset, skip_count = image.ifds[0]
        view = view_from_ifd(stream, offset)
        with open_image(view, file, header.size[0] * header.size[1]) as pil_image:
            if skip_count:
                pil_image.seek(skip_count)
            raster = convert_to_raster(pil_image)._replace(is_lossy=_is_lossy(pil_image, stream))
    else:
        pixels = apply_orientation(tiff.read_samples(file, image), header.orientation)
        raster = Raster(pixels, format="TIFF", alpha=header.alpha, is_composite=len(image.ifds) > 1)

    valid_mask = tiff.read_valid_mask(file, image)
    if valid_mask is not None:
        if valid_mask.shape != header.size:
            reason = f"its mask has size {valid_mask.shape}, not {header.size}"
            raise CorruptFileError.from_reason(file, reason)
        valid_mask = apply_orientation(valid_mask, header.orientation)
    elif header.is_georeferenced and raster.alpha and raster.palette is None:
        # In a GeoTIFF, a binary alpha band marks the area that has data.
        alpha = raster.pixels[..., -1]
        if alpha.any() and ((alpha == 0) | (alpha == alpha.max())).all():
            color = raster.pixels[..., :-1] if raster.pixels.shape[2] > 2 else raster.pixels[..., 0]
            raster, valid_mask = raster._replace(pixels=color, alpha=None), alpha > 0
    return raster._replace(nodata=header.nodata, valid_mask=valid_mask)


def _read_geometry(file: ImageFile) -> tuple[tuple[int, int], int]:
    """Read the stored (height, width) and the EXIF orientation."""
    if _needs_gdal(file):
        from edgekit.io.scenes.reading import read_scene_size

        return read_scene_size(file), 1
    with _open_stream(file) as stream:
        if tiff_image := _find_tiff_image(file, stream):
            from edgekit.io import tiff

            header = tiff.read_header(file, tiff_image)
            return header.size, header.orientation
        with _open_frame(file, stream) as image:
            return (image.height, image.width), _get_header_orientation(image)


def _get_page_index(file: ImageFile, page_count: int) -> int:
    if isinstance(file, Page) and file.index >= page_count:
        raise EdgekitError(f"Cannot read {file}: the file has {page_count} pages.")
    if isinstance(file, Path) and page_count > 1:
        raise EdgekitError(
            f"{file} holds {page_count} pages, but one image is expected. In Python, iterate "
            "over `edgekit.images.list_pages(path)`."
        )
    if isinstance(file, ImageBuffer) and page_count > 1:
        raise EdgekitError(
            f"Cannot read {file}: it holds {page_count} pages, but one image is expected. Save it "
            "as a file, and iterate over `edgekit.images.list_pages(path)`."
        )
    return file.index if isinstance(file, Page) else 0


def _can_have_frames(path: Path, image_format: str | None, header: bytes) -> bool:
    if image_format == "PNG":
        return b"acTL" in header or b"IDAT" not in header  # acTL precedes the pixel data.
    return image_format in _ANIMATED_FORMATS or path.suffix.lower() == ".mpo"


def _count_frames(path: Path, image: Image.Image) -> int:
    # The additional frames of a `.jpg` are previews or gain maps. Those of an `.mpo` are views.
    has_frames = image.format in _ANIMATED_FORMATS or path.suffix.lower() == ".mpo"
    return getattr(image, "n_frames", 1) if has_frames else 1


@contextmanager
def _open_frame(file: ImageFile, stream: BinaryIO) -> Iterator[Image.Image]:
    """Open `file` at its frame. An animation stays at its first, since `read_frame` decodes it."""
    with open_image(stream, file) as image:
        if not _is_animation_frame(file, image) and (
            index := _get_page_index(file, _count_frames(get_file_path(file), image))
        ):
            image.seek(index)
        yield image


def _is_animation_frame(file: ImageFile, image: Image.Image) -> TypeGuard[Page]:
    return isinstance(file, Page) and image.format in _ANIMATED_FORMATS


def _get_header_orientation(image: Image.Image) -> int:
    # The PNG plugin's override of `getexif` would decode the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _is_lossy(image: Image.Image, stream: BinaryIO) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in _read_prefix(stream, _HEADER_LENGTH)
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def _has_16_bit_color(image: Image.Image) -> bool:
    """Detect 16-bit color, of which Pillow would keep only the high byte."""
    if image.format not in ("PNG", "PPM") or image.mode not in ("RGB", "RGBA"):
        return False
    decoder_args = image.tile[0][3] if image.tile else ""  # type: ignore[attr-defined]
    return ";16" in decoder_args if isinstance(decoder_args, str) else decoder_args[-1] > 255


def _decode_16_bit_color(file: ImageFile, stream: BinaryIO) -> NDArray[np.uint16]:
    import cv2

    pixels = cv2.imdecode(np.frombuffer(_read_prefix(stream, -1), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise CorruptFileError.from_reason(file, "its pixel data cannot be decoded")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]].astype(np.uint16, order="C")


def _apply_cmyk_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert CMYK to sRGB with the ICC profile, without which the colors are inaccurate."""
    from PIL import ImageCms

    try:
        input_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        output_profile = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(input_profile, output_profile, "CMYK", "RGB").apply(image)
    except (ImageCms.PyCMSError, OSError):  # The profile is corrupt, or is an RGB profile.
        return image
