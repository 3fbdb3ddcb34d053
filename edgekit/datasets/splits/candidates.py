"""A linear-time search for the pairs of images that may overlap.

Locality-sensitive hashing finds similar descriptors among those of all images. A pair of images is
a candidate if at least two of its matches imply the same similarity transform.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.splits.features import Keypoints

_TABLE_COUNT = 16
_STABLE_BIT_COUNT = 48  # Keys use the low bits, whose low frequencies are the least noisy.
_KEY_BIT_RANGE = (14, 26)
_BUCKET_WINDOW = 2  # Successors in a bucket that a descriptor is compared with, whatever its size.
_MAX_HAMMING_DISTANCE = 11
_MAX_MATCHES_PER_PASS = 3  # For each pair of images.
_MIN_BASELINE = 6  # In pixels. Closer keypoints are one structure on two pyramid levels.
_POSITION_TOLERANCE = 0.25  # As a fraction of the distance between the two keypoints.
_FACTOR_TOLERANCE = 0.35  # About one pyramid level, or 20 degrees.
_SUPPORT_WINDOW = 3  # Further matches of the same image pair that a match is tested against.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INDEX_MASK = np.uint64(0xFFFFFFFF)


class Matches(NamedTuple):
    """Corresponding keypoints of two images. All fields have one element for each match.

    Attributes:
        sources: Positions in the first image as x + iy, conjugated if `is_mirrored`.
        targets: Positions in the second image.
        factors: The rotation and scale from source to target, as a complex factor.
        is_mirrored: Whether one patch is the mirror image of the other.
    """

    sources: NDArray[np.complex64]
    targets: NDArray[np.complex64]
    factors: NDArray[np.complex64]
    is_mirrored: NDArray[np.bool_]

    def select(self, index: Any) -> "Matches":
        """Apply a NumPy index to every field."""
        return Matches(*(field[index] for field in self))


def find_candidates(keypoints: Keypoints, counts: Sequence[int]) -> list[tuple[int, int]]:
    """Find the pairs of images with geometrically consistent descriptor matches.

    Args:
        keypoints: The keypoints of all images, concatenated.
        counts: The number of keypoints of each image.

    Returns:
        Pairs of image indices, in decreasing order of their number of consistent matches.
    """
    image_indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    first, second = _match_descriptors(np.ascontiguousarray(keypoints["descriptor"]), image_indices)
    pair_keys = image_indices[first].astype(np.int64) * len(counts) + image_indices[second]
    order = np.argsort(pair_keys, kind="stable")
    is_repeated = np.zeros(len(order) + 1, bool)
    is_repeated[1:-1] = pair_keys[order[1:]] == pair_keys[order[:-1]]
    order = order[is_repeated[1:] | is_repeated[:-1]]
    pair_keys, sources, targets = (
        pair_keys[order],
        keypoints[first[order]],
        keypoints[second[order]],
    )

    matches = make_matches(sources, targets)
    is_supported = np.zeros(len(pair_keys), bool)
    for shift in range(1, _SUPPORT_WINDOW + 1):
        is_same_pair = pair_keys[:-shift] == pair_keys[shift:]
        is_consistent = are_consistent(
            matches.select(np.s_[:-shift]), matches.select(np.s_[shift:])
        )
        is_supported[:-shift] |= is_same_pair & is_consistent

    pair_keys, support = np.unique(pair_keys[is_supported], return_counts=True)
    first, second = np.divmod(pair_keys[np.argsort(-support, kind="stable")], len(counts))
    return list(zip(first.tolist(), second.tolist(), strict=True))


def make_matches(sources: Keypoints, targets: Keypoints) -> Matches:
    """Compute the transform that each pair of corresponding keypoints implies."""
    is_mirrored = sources["is_mirrored"] != targets["is_mirrored"]
    axes = np.where(is_mirrored, sources["axis"].conj(), sources["axis"])
    return Matches(
        sources=np.where(is_mirrored, sources["position"].conj(), sources["position"]),
        targets=np.ascontiguousarray(targets["position"]),
        factors=targets["axis"] * axes.conj() / (np.abs(axes) ** 2 + 1e-6),
        is_mirrored=is_mirrored,
    )


def are_consistent(first: Matches, second: Matches) -> NDArray[np.bool_]:
    """Test elementwise, with broadcasting, whether two matches imply about the same transform."""
    expected = (second.sources - first.sources) * first.factors
    actual = second.targets - first.targets
    baselines = np.abs(actual)
    return (
        (first.is_mirrored == second.is_mirrored)
        & (baselines > _MIN_BASELINE)
        & (np.abs(expected - actual) < _POSITION_TOLERANCE * baselines)
        & (np.abs(first.factors - second.factors) < _FACTOR_TOLERANCE * np.abs(first.factors))
    )


def _match_descriptors(
    descriptors: NDArray[np.uint64], image_indices: NDArray[np.int32]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return unique index pairs of similar descriptors from different images, smaller first."""
    # A key of log2(N) bits leaves about one descriptor in a bucket, so the cost is linear in N.
    key_bit_count = int(np.clip(len(descriptors).bit_length(), *_KEY_BIT_RANGE))
    indices = np.arange(len(descriptors), dtype=np.uint64)
    matches = []
    for mask in _make_key_masks(key_bit_count):
        entries = descriptors & mask
        entries *= _HASH_MULTIPLIER
        entries &= ~_INDEX_MASK
        entries |= indices
        entries.sort()
        entries &= _INDEX_MASK
        order = entries.view(np.int64)
        sorted_descriptors = descriptors[order]
        for shift in range(1, _BUCKET_WINDOW + 1):
            distances = np.bitwise_count(sorted_descriptors[:-shift] ^ sorted_descriptors[shift:])
            hits = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
            first, second = order[hits], order[hits + shift]
            selected = _limit_per_image_pair(image_indices[first], image_indices[second])
            matches.append(first[selected] << 32 | second[selected])
    packed = np.sort(np.concatenate(matches))
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return packed >> 32, packed & 0xFFFFFFFF


def _limit_per_image_pair(first_images: NDArray, second_images: NDArray) -> NDArray[np.intp]:
    """Select a few matches of each image pair, to bound the memory for near-identical frames."""
    indices = np.flatnonzero(first_images < second_images)
    keys = first_images[indices].astype(np.int64) << 32 | second_images[indices]
    order = np.argsort(keys, kind="stable")
    keys, limit = keys[order], _MAX_MATCHES_PER_PASS
    is_selected = np.ones(len(keys), bool)
    is_selected[limit:] = keys[limit:] != keys[:-limit]
    return indices[order[is_selected]]


def _make_key_masks(bit_count: int) -> list[np.uint64]:
    # The legacy generator's stream is frozen, which keeps splits stable across NumPy versions.
    rng = np.random.RandomState(0)
    return [
        np.uint64(sum(1 << bit for bit in rng.permutation(_STABLE_BIT_COUNT)[:bit_count].tolist()))
        for _ in range(_TABLE_COUNT)
    ]
