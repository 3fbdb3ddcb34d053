"""Image file discovery, format detection, page naming and the errors that all decoders share."""

import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from edgekit.errors import EdgekitError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".tif", ".tiff", ".bmp"}
    | {".webp", ".gif", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"}
)
"""The usual suffixes of the supported formats. The decoder is chosen by content, not by suffix."""

SUPPORTED_FORMATS = "JPEG, PNG, TIFF, GIF, BMP, WebP, AVIF, PGM or PPM"

MAX_PIXELS = 250_000_000
"""Images with more pixels are rejected from their header, before any memory is allocated."""

CAMERA_RAW = "camera raw"
_UNSUPPORTED_SUFFIXES = {
    CAMERA_RAW: ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2 .srw",
    "HEIF": ".heic .heif .hif",
    "JPEG 2000": ".jp2 .j2k .jpx",
    "JPEG XL": ".jxl",
    "OpenEXR": ".exr",
    "Photoshop": ".psd",
    "TGA": ".tga",
    "PCX": ".pcx",
    "QOI": ".qoi",
    "FITS": ".fits .fit",
    "DICOM": ".dcm .dicom",
    "NIfTI": ".nii .nii.gz",
    "NRRD": ".nrrd",
    "MetaImage": ".mha .mhd",
    "microscope": ".czi .dm3 .dm4 .lif .mrc .nd2",
}
_UNSUPPORTED_FORMATS = {
    suffix: name for name, suffixes in _UNSUPPORTED_SUFFIXES.items() for suffix in suffixes.split()
}
_NON_IMAGE_SUFFIXES = frozenset({".csv", ".json", ".mat", ".npy", ".txt", ".xml", ".yaml"})

SIGNATURE_LENGTH = 32
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG)|(?P<GIF>GIF8[79]a)|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<BMP>BM.{13}\0\0\0)|(?P<WEBP>RIFF....WEBP)|(?P<PPM>P[1-6f]\s+[\d#])"
    rb"|(?P<AVIF>....ftyp(?:....)*?avi[fs])",
    re.DOTALL,
)


class CorruptFileError(EdgekitError):
    """A file is truncated, or its content is invalid for its format."""

    @classmethod
    def from_reason(cls, source: object, reason: object) -> Self:
        """Create the error for `source`, with the decoder's `reason`."""
        return cls(
            f"Cannot read {source}: it is cut off or corrupt ({reason}). Copy or save it again."
        )


@dataclass(frozen=True)
class Page:
    """One image of a multi-page TIFF or of an animation. `index` counts from 0."""

    path: Path
    index: int

    def __str__(self) -> str:
        return f"{self.path} (page {self.index + 1})"


@dataclass(frozen=True)
class SceneWindow(Page):
    """A part of a large raster, which is read without the rest. `index` counts its windows."""

    rows: range
    columns: range

    def __str__(self) -> str:
        return f"{self.path} (the window at row {self.rows.start}, column {self.columns.start})"

    @property
    def box(self) -> tuple[slice, slice]:
        """The rows and the columns as slices."""
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


@dataclass(frozen=True, eq=False)
class ImageBuffer:
    """The contents of an image file, in memory."""

    contents: bytes = field(repr=False)
    name: str = "the image data"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_source(cls, source: object) -> Self | None:
        """Copy bytes, or read a binary file object from its start. Return None for other types.

        Raises:
            EdgekitError: The file object is closed, unreadable, or in text mode.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(bytes(source))
        if not hasattr(source, "read") or isinstance(source, os.PathLike):
            return None
        name = getattr(source, "name", None)
        name = name if isinstance(name, str) and name else "the file object"
        try:
            if hasattr(source, "seek") and getattr(source, "seekable", lambda: True)():
                source.seek(0)
            contents = None if isinstance(source, io.TextIOBase) else source.read()
        except (OSError, ValueError) as error:
            raise EdgekitError(f"Cannot read {name}: {error}") from None
        if not isinstance(contents, bytes):
            raise EdgekitError(
                f"Cannot read {name}: its `read` does not return bytes. Open it with mode 'rb', "
                "or pass its contents."
            )
        return cls(contents, name)


ImageFile = Path | Page | ImageBuffer


def get_file_path(file: ImageFile) -> Path:
    """Return the path of the file that contains the image. A buffer's is only its name."""
    if isinstance(file, ImageBuffer):
        return Path(file.name)
    return file.path if isinstance(file, Page) else file


def open_file(file: ImageFile) -> BinaryIO:
    """Open the file that contains the image, for reading."""
    if isinstance(file, ImageBuffer):
        return io.BytesIO(file.contents)
    return get_file_path(file).open("rb")


def format_page_name(name: str, file: object) -> str:
    """Return the name that identifies an image in splits, scores and predictions.

    Args:
        name: The name of the file.
        file: The image. If it is a `Page`, its number is appended to `name`.

    >>> format_page_name("stack", Page(Path("stack.tif"), 0))
    'stack_page0001'
    """
    return f"{name}_page{file.index + 1:04}" if isinstance(file, Page) else name


def check_size(source: object, pixel_count: int) -> None:
    """Raise an `EdgekitError` that names `source` if `pixel_count` exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise EdgekitError(
            f"{source} exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it or split it "
            "into tiles. With --format tif or geojson, a GeoTIFF of any size is read by windows."
        )


def detect_format(header: bytes) -> str | None:
    """Return Pillow's name of the supported format whose signature starts `header`, or None."""
    match = _SIGNATURES.match(header[:SIGNATURE_LENGTH])
    return match.lastgroup if match else None


def get_full_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, which has two parts for `.gz`, as in `.nii.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() + suffix if suffix == ".gz" else suffix


def get_unsupported_format(path: Path) -> str | None:
    """Return the name of the unsupported image format that the suffix denotes, or None."""
    return _UNSUPPORTED_FORMATS.get(get_full_suffix(path))


def is_hidden(name: str) -> bool:
    """Return whether a file or directory name is hidden or generated by the operating system."""
    return name.startswith((".", "__MACOSX"))


def select_files(paths: Iterable[Path], suffixes: frozenset[str]) -> list[Path]:
    """Select the files of the requested types.

    If `suffixes` includes all of `SUFFIXES`, every image is selected, so that none is skipped
    silently: also those that only their content identifies, and those in an unsupported format,
    which raise an error when they are read. Sidecar files of a selected file are excluded, such
    as `a.cr2` next to `a.jpg`, or `a.tif.ovr` next to `a.tif`.

    Args:
        paths: The candidate files.
        suffixes: The lowercase suffixes to select, with their dots.

    Returns:
        The selected paths, in no particular order.
    """
    selected: list[Path] = []
    remaining: list[Path] = []
    for path in paths:
        (selected if path.suffix.lower() in suffixes else remaining).append(path)
    if not remaining or not suffixes >= SUFFIXES:
        return selected
    images = [path for path in selected if path.suffix.lower() in SUFFIXES]
    image_paths, image_stems = set(images), {path.with_suffix("") for path in images}
    for path in remaining:
        if path.with_suffix("") in image_paths:
            continue
        unsupported_format = get_unsupported_format(path)
        if (unsupported_format and path.with_suffix("") not in image_stems) or (
            unsupported_format != CAMERA_RAW and _has_image_signature(path)
        ):
            selected.append(path)
    return selected


def find_files(directory: Path, suffixes: frozenset[str] = SUFFIXES) -> list[Path]:
    """List the files under `directory` that `select_files` selects for `suffixes`.

    Symbolic links are followed. Hidden files and directories are skipped.

    Returns:
        The paths, sorted.
    """
    paths: list[Path] = []
    for parent_name, subdirectories, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        if parent.is_symlink() and any(map(parent.samefile, parent.parents)):
            subdirectories.clear()  # A link to an ancestor would recurse forever.
            continue
        subdirectories[:] = [name for name in subdirectories if not is_hidden(name)]
        paths += (parent / name for name in file_names if not is_hidden(name))
    return sorted(select_files(paths, suffixes))


def find_images(directory: Path) -> list[Path]:
    """List the image files under `directory`, sorted.

    Images in unsupported formats are included. Reading one raises an error that names its format.
    """
    return find_files(directory)


def _has_image_signature(path: Path) -> bool:
    if path.suffix.lower() in _NON_IMAGE_SUFFIXES:
        return False
    try:
        if not path.is_file():  # Opening a named pipe would block.
            return False
        with path.open("rb") as stream:
            return detect_format(stream.read(SIGNATURE_LENGTH)) is not None
    except OSError:
        return False
