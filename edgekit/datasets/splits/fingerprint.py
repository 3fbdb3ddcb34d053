"""Lookup of images in a model's `DatasetFingerprint`."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgekit.datasets.base import SPLITS, Source, Split
from edgekit.datasets.pairing import Pair
from edgekit.datasets.scene_windows import is_large_scene
from edgekit.datasets.splits.duplicates import compute_hashes, count_set_bits, find_near_hashes
from edgekit.datasets.splits.scene_overlaps import find_overlapping_splits
from edgekit.datasets.thumbnails import load_thumbnails
from edgekit.errors import EdgekitError
from edgekit.io.image_files import SceneWindow

if TYPE_CHECKING:
    from edgekit.config.fingerprint import DatasetFingerprint

_MAX_MATCH_DISTANCE = 8  # In bits. Two frames of a slow video can also be this close.
_MIN_SET_BITS = 48  # A hash with fewer comes from a pattern too simple to identify an image.


def encode_hashes(sources: Sequence[Source]) -> str:
    """Return the perceptual hashes of `sources` in Base64, as `DatasetFingerprint` stores them."""
    return base64.b64encode(compute_hashes(load_thumbnails(sources)).tobytes()).decode()


def find_trained_sources(
    fingerprint: "DatasetFingerprint", sources: Sequence[Source]
) -> list[Source]:
    """Return the `sources` whose images, or copies or parts of them, the model was trained on."""
    splits = _match_by_content(fingerprint, sources)
    return [source for index, source in enumerate(sources) if splits.get(index) == "train"]


def find_recorded_splits(
    fingerprint: "DatasetFingerprint", sources: Sequence[Source]
) -> dict[str, Split]:
    """Return the split that each of `sources` was in when the model was trained.

    Content takes precedence. Names are compared too, unless the hashes show that `sources` belong
    to another data set.

    Returns:
        Splits by source name. Sources that the fingerprint does not contain are omitted.

    Raises:
        EdgekitError: If the fingerprint has neither names nor hashes.
    """
    if not (fingerprint.split or fingerprint.hashes):
        raise EdgekitError(
            "This checkpoint has format 1, which does not record the split, so a newly drawn test "
            "split could contain its training images. Set `data.split_file` to its run's "
            "split.json. For images that it was not trained on, run `edgekit data` first."
        )
    content_matches = _match_by_content(fingerprint, sources)
    if fingerprint.hashes and not content_matches:
        return {}
    recorded = {name: split for split, names in fingerprint.split.items() for name in names}
    splits = {source.name: recorded[source.name] for source in sources if source.name in recorded}
    return splits | {sources[index].name: split for index, split in content_matches.items()}


def _match_by_content(
    fingerprint: "DatasetFingerprint", sources: Sequence[Source]
) -> dict[int, Split]:
    """Map each source's index to the first split that contains any of its pixels."""
    if not fingerprint.hashes:
        return {}
    matches = [*_match_hashes(fingerprint, sources).items()]
    matches += find_overlapping_splits(fingerprint, sources)
    matches += _match_whole_scenes(fingerprint, sources)
    return dict(sorted(matches, key=lambda match: SPLITS.index(match[1]), reverse=True))


def _match_whole_scenes(
    fingerprint: "DatasetFingerprint", sources: Sequence[Source]
) -> list[tuple[int, Split]]:
    """Give each window the split of its scene, if the model read that scene whole."""
    indices_by_scene = defaultdict(list)
    for index, source in enumerate(sources):
        if isinstance(source, Pair) and isinstance(source.image, SceneWindow):
            indices_by_scene[source.image.path, source.bands].append(index)
    scenes = {
        Pair(path.name, path, bands=bands): indices
        for (path, bands), indices in indices_by_scene.items()
        if not is_large_scene(path)
    }
    splits = _match_hashes(fingerprint, list(scenes)) if scenes else {}
    return [
        (index, splits[scene_index])
        for scene_index, indices in enumerate(scenes.values())
        if scene_index in splits
        for index in indices
    ]


def _match_hashes(fingerprint: "DatasetFingerprint", sources: Sequence[Source]) -> dict[int, Split]:
    """Map each source's index to the split with the nearest hash. Train wins a tie."""
    thumbnails = load_thumbnails(sources)
    candidates: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for split_index, split in enumerate(SPLITS):
        hashes = fingerprint.unpack_hashes(split)
        distinctive_hashes = hashes[count_set_bits(hashes) >= _MIN_SET_BITS]
        for matches in find_near_hashes(thumbnails, distinctive_hashes, _MAX_MATCH_DISTANCE):
            indices, distances = matches.query_indices.tolist(), matches.distances.tolist()
            for index, distance in zip(indices, distances, strict=True):
                candidates[index].append((distance, split_index))
    return {index: SPLITS[min(ranked)[1]] for index, ranked in candidates.items()}
