"""Assignment of label files to images by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from edgekit import images
from edgekit.config.splits import Split
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile, format_page_name, list_pages
from edgekit.images.patterns import Match, find_matches, parse_split_name
from edgekit.io.annotation_files import (
    UnsupportedLabelFormatError,
    create_unsupported_format_error,
    list_entries,
    read_source_image_path,
)
from edgekit.io.yolo import is_yolo_file
from edgekit.labels.files import (
    ARRAY_SUFFIXES,
    GEOJSON_SUFFIX,
    VECTOR_SUFFIXES,
    GeoJsonLabel,
    LabelFile,
    attach_image,
    is_vector_label,
)

SUFFIXES = images.SUFFIXES | ARRAY_SUFFIXES | VECTOR_SUFFIXES
"""The suffixes of the supported label formats."""

type Key = tuple[Split | None, str]
"""An image's split, if its path names one, and its name."""

_LABEL_POSTFIX = re.compile(
    r"(.+)[-_. ](gt|ground_?truth|truth|masks?|labels?|seg|segmentation|anno?|annotations?|manual"
    r"|edges?|boundary|boundaries|contours?|skeleton)[-_. ]?\d*",
    re.IGNORECASE,
)


def find_labels(
    directory: Path, names: Collection[str] = (), suffixes: frozenset[str] = SUFFIXES
) -> dict[str, tuple[LabelFile, ...]]:
    """Find the label files under `directory`, grouped by image.

    Args:
        directory: The directory to search recursively.
        names: The names of the images or predictions. If `a` is among them, `a.1.png` and
            `a.2.png`, or all files in `a/`, are its annotators. Without names, only files numbered
            from 1 are grouped. YOLO labels require a mapping from each name to its image file.
        suffixes: The file types to select.

    Returns:
        The files of each image, by its relative path without the suffix.

    Raises:
        EdgekitError: Two files have the same name, or an annotation file cannot be read.
    """
    matches = find_matches(directory, ".", suffixes)
    label_names = {match.name for match in matches}
    names = names or [
        name[:-2] for name in label_names if name.endswith(".1") and f"{name[:-1]}2" in label_names
    ]
    keys = {(None, name): names[name] if isinstance(names, Mapping) else None for name in names}
    return {name: files for (_, name), files in assign_labels(matches, keys).items()}


def index_files_by_name(directory: Path, suffixes: frozenset[str]) -> dict[str, ImageFile]:
    """Index the files with `suffixes` under `directory` by relative path without the suffix."""
    files = index_by_key(find_matches(directory, ".", suffixes))
    return {name: file for (_, name), file in files.items()}


def index_by_key(matches: Iterable[Match]) -> dict[Key, ImageFile]:
    """Index each image, and each page of a multi-page file, by its split and name.

    Raises:
        EdgekitError: Two images have the same key.
    """
    files_by_key = defaultdict(list)
    for match in matches:
        for file in list_pages(match.path):
            files_by_key[match.split, format_page_name(match.name, file)].append(file)
    _check_unique_names(files_by_key.values())
    return {key: file for key, (file,) in files_by_key.items()}


def assign_labels(
    matches: Iterable[Match], keys: Collection[Key]
) -> dict[Key, tuple[LabelFile, ...]]:
    """Assign label files to images.

    Args:
        matches: The label files.
        keys: The keys of the images. YOLO and GeoJSON labels require a mapping to their files.

    Returns:
        The label files by image key. A label without an image has a key made from its own name.

    Raises:
        EdgekitError: Files conflict, an annotation file cannot be read, or no file is in a
            supported label format.
    """
    keys_by_name: dict[str, list[Key]] = defaultdict(list)
    for key in keys:
        keys_by_name[normalize_name(key[1])].append(key)
    labels_by_key: dict[Key, list[tuple[str, LabelFile]]] = defaultdict(list)
    for match, file in _expand_label_files(matches, keys_by_name):
        candidates = (
            (key, postfix)
            for name, postfix in _iterate_candidate_names(match)
            for key in keys_by_name.get(normalize_name(format_page_name(name, file)), ())
            if key[0] == match.split or None in (key[0], match.split)
        )
        key, postfix = next(candidates, ((match.split, format_page_name(match.name, file)), ""))
        image = keys.get(key) if isinstance(keys, Mapping) else None
        label = attach_image(file, image) if isinstance(image, ImageFile) else file
        labels_by_key[key].append((postfix, label))
    for labels in labels_by_key.values():
        if len({postfix for postfix, _ in labels}) > 1:
            raise EdgekitError(
                f"{' and '.join(str(file) for _, file in labels)} both seem to label one image. "
                "Select the files to read with a pattern, such as 'labels/<name>_gt.png'."
            )
    files_by_key = {key: tuple(file for _, file in labels) for key, labels in labels_by_key.items()}
    return _share_geojson_file(files_by_key, keys) or files_by_key


def assign_masks(matches: Sequence[Match], keys: Collection[Key]) -> dict[Key, ImageFile]:
    """Assign field-of-view masks to the images with `keys`.

    A single file whose name matches no image applies to all of them.

    Raises:
        EdgekitError: An image has several masks.
    """
    masks = assign_labels(matches, keys)
    if len(masks) == 1 and not matches[0].has_explicit_name and masks.keys().isdisjoint(keys):
        return dict.fromkeys(keys, matches[0].path)
    _check_unique_names(masks.values())
    return {key: file for key, (file,) in masks.items() if isinstance(file, ImageFile)}


def normalize_name(name: str) -> str:
    """Convert `name` to Unicode NFC, since macOS stores accented letters in decomposed form."""
    return unicodedata.normalize("NFC", name)


def _share_geojson_file(
    files_by_key: Mapping[Key, Sequence[LabelFile]], keys: Collection[Key]
) -> dict[Key, tuple[LabelFile, ...]]:
    """A single GeoJSON file that has no image's name labels all images. Otherwise return {}."""
    files = [file for files in files_by_key.values() for file in files]
    path = files[0] if len(files) == 1 else None
    is_unpaired_geojson = isinstance(path, Path) and path.suffix.lower() == GEOJSON_SUFFIX
    if not (is_unpaired_geojson and isinstance(keys, Mapping)):
        return {}
    return {
        key: (GeoJsonLabel(path, image, is_shared=len(keys) > 1),)  # type: ignore[arg-type]
        for key, image in keys.items()
        if image
    }


def _expand_label_files(
    matches: Iterable[Match], image_names: Collection[str]
) -> list[tuple[Match, LabelFile]]:
    """List one label per page and per annotated image. Skip unrelated text, JSON and XML files."""
    matches_by_stem = defaultdict(list)
    for match in matches:
        matches_by_stem[match.path.with_suffix("")].append(match)
    groups = list(map(_remove_sidecar_files, matches_by_stem.values()))
    _check_unique_names([match.path for match in group] for group in groups)
    labels: list[tuple[Match, LabelFile]] = []
    errors = []
    for (match,) in groups:
        try:
            labels += _expand_label_file(match, image_names)
        except UnsupportedLabelFormatError as error:
            if match.path.name != "split.json":
                errors.append(error)
    if errors and not labels:
        raise errors[0]
    return labels


def _expand_label_file(match: Match, image_names: Collection[str]) -> list[tuple[Match, LabelFile]]:
    path = match.path
    if not is_vector_label(path):
        is_array = path.suffix.lower() in ARRAY_SUFFIXES
        return [(match, file) for file in ([path] if is_array else list_pages(path))]
    if path.suffix.lower() == GEOJSON_SUFFIX:
        return [(match, path)]
    has_image_name = normalize_name(match.name) in image_names
    if path.suffix.lower() == ".txt":
        if has_image_name or is_yolo_file(path):
            return [(match, path)]
        raise create_unsupported_format_error(path)
    if has_image_name and len(image_names) > 1:  # A per-image file need not be parsed yet.
        return [(match, path)]
    labels: list[tuple[Match, LabelFile]] = []
    for entry in list_entries(path):
        if isinstance(entry, Path):
            labels.append((match, entry))
            continue
        parts = (*entry.file_name.parent.parts, entry.file_name.stem)
        subpaths = ["/".join(parts[start:]) for start in range(len(parts))]
        name = next((name for name in subpaths if normalize_name(name) in image_names), subpaths[0])
        split = match.split or parse_split_name(entry.subset or "")
        labels.append((match._replace(name=name, split=split, has_explicit_name=False), entry))
    return labels


def _remove_sidecar_files(matches: list[Match]) -> list[Match]:
    """Among files with one stem, drop the image that LabelMe annotated, or else metadata files."""
    if len(matches) == 1:
        return matches
    matches = [match for match in matches if match.path.suffix.lower() != ".txt"] or matches
    vectors = [match for match in matches if is_vector_label(match.path)]
    if not vectors or len(vectors) == len(matches):
        return matches
    source_image = read_source_image_path(vectors[0].path)
    rasters = [match for match in matches if match not in vectors and match.path != source_image]
    return rasters or vectors


def _iterate_candidate_names(match: Match) -> Iterator[tuple[str, str]]:
    """Yield the possible names of a label's image, most likely first, with the removed postfix."""
    name = match.name
    yield name, ""
    if match.has_explicit_name:
        if match.has_trailing_wildcard:
            # `<name>_*.png` captures `a_b` from `a_b_c.png`, although the image may be `a`.
            separators = [separator.start() for separator in re.finditer(r"[-_. ]", name)]
            yield from ((name[:index], "") for index in reversed(separators))
        return
    stem, _, last_part = name.rpartition(".")
    if last_part.isdecimal() or f".{last_part.lower()}" in images.SUFFIXES:
        yield stem, ""
    if postfix_match := _LABEL_POSTFIX.fullmatch(name):
        yield postfix_match[1], postfix_match[2].lower()
    yield name.rpartition("/")[0], ""


def _check_unique_names(groups: Iterable[Collection[object]]) -> None:
    if conflicts := [" and ".join(map(str, files)) for files in groups if len(files) > 1]:
        raise EdgekitError(
            "Files are paired by name, but these have the same name. Keep one of each, or select "
            f"the files to read with a pattern:{format_bullet_list(conflicts)}"
        )
