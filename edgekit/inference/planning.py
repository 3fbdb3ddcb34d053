"""Listing the images to predict, and choosing an output path for each."""

import logging
import os
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import (
    SUFFIXES,
    ImageFile,
    find_files,
    format_page_name,
    get_file_path,
    list_pages,
)
from edgekit.inference.formats import Style, is_prediction, is_unmodified_prediction
from edgekit.io.files import check_writable
from edgekit.io.ownership import check_replaceable, is_owned
from edgekit.io.video_files import OUTPUT_SUFFIX, VIDEO_SUFFIXES, is_clip

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 255  # The limit of all common file systems.
_PRESERVED_END_CHARACTERS = 24  # Enough for a page number and two suffixes.
_CLIP_OPTIONS_MESSAGE = (
    "A clip is written as a clip of maps or overlays, so --format, --graph and --regions do not "
    "apply. In Python, `edgekit.io.video.read_frames` yields its frames for any other output."
)
_MISSING_PYAV_MESSAGE = "They need PyAV, which is edgekit's `video` extra: run `pip install av`."


class Job(NamedTuple):
    """An input image or clip, and the path of its prediction.

    If each class has a file of its own, those are `class_outputs`, under the directory `output`.
    """

    photo: ImageFile
    output: Path
    class_outputs: tuple[Path, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that the job writes."""
        return self.class_outputs or (self.output,)


def plan(
    inputs: Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    style: Style,
    overwrite: bool = False,
) -> list[Job]:
    """Assign a distinct output file to each input image. Nothing is written.

    Args:
        inputs: Images, clips, and directories whose subdirectories are mirrored under `out`.
        out: The output directory.
        style: Provides the outputs' suffix.
        overwrite: Also replace files that are not unmodified predictions. Inputs are never
            replaced.

    Returns:
        One job for each image or clip, and for each page or frame of an image that has several.

    Raises:
        EdgekitError: If a directory has no images, `out` is not writable, or a file would be lost.
    """
    output_directory = expand_path(out)
    has_file_suffix = output_directory.suffix.lower() in {
        *SUFFIXES,
        *VIDEO_SUFFIXES,
        ".svg",
        ".json",
        ".csv",
        ".geojson",
    }
    if has_file_suffix and not output_directory.exists():
        raise EdgekitError(
            f"--out must be a directory, but {output_directory} looks like a file. Each output is "
            "named after its image, and --format chooses its type."
        )
    check_writable(output_directory)
    unique_files: dict[Path, tuple[Path, Path]] = {}
    for input_path in inputs:
        for path, relative_path in _list_inputs(expand_path(input_path), output_directory, style):
            unique_files.setdefault(path.parent.resolve() / path.name, (path, relative_path))
    relative_paths = {
        page: relative_path.with_name(
            format_page_name(relative_path.stem, page) + relative_path.suffix
        )
        for path, relative_path in unique_files.values()
        for page in list_pages(path)
    }
    outputs = _assign_output_paths(relative_paths, f".{style.format}")
    jobs = [Job(image, output_directory / output) for image, output in outputs.items()]
    check_outputs(jobs, overwrite)
    return jobs


def check_outputs(jobs: list[Job], overwrite: bool) -> None:
    """Raise an `EdgekitError` if `jobs` would replace an input, or a user's file by default."""
    check_inputs_preserved(jobs, {get_file_path(job.photo) for job in jobs})
    files = (path for job in jobs for path in job.files)
    check_replaceable(files, overwrite, has_valid_signature=is_unmodified_prediction)


def _list_inputs(input_path: Path, output_directory: Path, style: Style) -> list[tuple[Path, Path]]:
    """Return the path of each image or clip, and its path relative to `input_path`."""
    accepts_clips = style.format == "png" and not (style.graph or style.regions)
    if not input_path.is_dir():  # A missing file is reported later, with the unreadable ones.
        if is_clip(input_path) and not accepts_clips:
            raise EdgekitError(f"{input_path} is a clip. {_CLIP_OPTIONS_MESSAGE}")
        return [(input_path, Path(input_path.name))]
    root, output_directory = input_path.resolve(), output_directory.resolve()

    def is_output(relative_path: Path) -> bool:
        path = root / relative_path
        return path.is_relative_to(output_directory) and (
            root in output_directory.parents or (is_owned if is_clip(path) else is_prediction)(path)
        )

    paths = find_files(input_path, SUFFIXES | VIDEO_SUFFIXES)
    clips = set(filter(is_clip, paths))
    if clips and not (accepts_clips and find_spec("av")):
        reason = _MISSING_PYAV_MESSAGE if accepts_clips else _CLIP_OPTIONS_MESSAGE
        log.warning("Skipped %d clips in %s. %s", len(clips), input_path, reason)
        accepts_clips = False
    files = [
        (path, path.relative_to(input_path))
        for path in paths
        if path.suffix.lower() not in VIDEO_SUFFIXES or (accepts_clips and path in clips)
    ]
    if images := [(path, relative) for path, relative in files if not is_output(relative)]:
        return images
    raise EdgekitError(
        f"{input_path} holds no images ({' '.join(sorted(SUFFIXES))}) "
        f"{'or clips ' if accepts_clips else ''}outside the --out directory."
    )


def _assign_output_paths(paths: dict[ImageFile, Path], suffix: str) -> dict[ImageFile, Path]:
    """Map `a.jpg` to `a.png`, or after a conflict to `a.jpg.png`, `a.jpg.2.png` and so on."""
    suffixes = {image: OUTPUT_SUFFIX if is_clip(image) else suffix for image in paths}
    outputs = {
        image: _replace_name(path, path.stem + suffixes[image]) for image, path in paths.items()
    }
    use_counts = Counter(map(_normalize_path, outputs.values()))
    conflicts = [image for image, path in outputs.items() if use_counts[_normalize_path(path)] > 1]
    used_paths = set(use_counts)
    counters: dict[str, count[int]] = defaultdict(lambda: count(1))
    for image in conflicts:
        path = paths[image]
        for number in counters[_normalize_path(path)]:
            infix = "" if number == 1 else f".{number}"
            outputs[image] = _replace_name(path, f"{path.name}{infix}{suffixes[image]}")
            if _normalize_path(outputs[image]) not in used_paths:
                break
        used_paths.add(_normalize_path(outputs[image]))
    if conflicts:
        renamed = format_bullet_list(f"{image} -> {outputs[image]}" for image in conflicts)
        log.warning("These images have conflicting output names, which were extended:%s", renamed)
    return outputs


def _replace_name(path: Path, name: str) -> Path:
    """Like `with_name`, but replace the middle of a name that is too long by its checksum."""
    if len(os.fsencode(name)) > _MAX_NAME_BYTES:
        start = name[:-_PRESERVED_END_CHARACTERS]
        end = f"~{zlib.crc32(os.fsencode(name)):08x}~{name[-_PRESERVED_END_CHARACTERS:]}"
        while len(os.fsencode(name := start + end)) > _MAX_NAME_BYTES:
            start = start[:-1]
    return path.with_name(name)


def _normalize_path(path: Path) -> str:
    """Many file systems ignore case and Unicode normalization."""
    return unicodedata.normalize("NFC", path.as_posix()).casefold()


def check_inputs_preserved(jobs: list[Job], input_paths: Iterable[Path]) -> None:
    """Raise an `EdgekitError` if `jobs` would replace one of `input_paths`."""
    input_ids = {_get_file_id(path) for path in input_paths if path.exists()}
    existing_outputs = (path for job in jobs for path in job.files if path.exists())
    if conflicts := [path for path in existing_outputs if _get_file_id(path) in input_ids]:
        raise EdgekitError(
            "Nothing was written. Choose another --out, because these inputs would be lost:"
            f"{format_bullet_list(conflicts)}"
        )


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
