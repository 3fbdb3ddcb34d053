"""Detection of whole-image copies: renamed, recompressed, resized, mirrored or rotated by 90°.

An image's perceptual hash is the signs of its thumbnail's lowest 16 x 16 DCT coefficients. Two
images whose hashes have an equal row are candidates, which keeps the search linear. Comparing
their thumbnails then rejects images that are only similar, such as two retinas.

Checkpoints store these hashes, so their definition must not change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.thumbnails import THUMBNAIL_SIZE, Thumbnails

type Hashes = NDArray[np.uint16]
"""(N, 16): one 16-bit integer for each row of coefficients."""
type Indices = NDArray[np.intp]

_HASH_SIZE = 16
_DCT_BASIS = np.cos(
    np.outer(np.arange(_HASH_SIZE), np.arange(THUMBNAIL_SIZE) + 0.5) * np.pi / THUMBNAIL_SIZE,
    dtype=np.float32,
)
_BOX_FILTER = (
    np.eye(THUMBNAIL_SIZE - 1, THUMBNAIL_SIZE, dtype=np.float32)
    + np.eye(THUMBNAIL_SIZE - 1, THUMBNAIL_SIZE, 1, dtype=np.float32)
) / 2
_MIRROR_SIGNS = np.resize(np.array([1, -1], np.float32), _HASH_SIZE)
_ROW_BUCKET_OFFSETS = np.arange(_HASH_SIZE) << _HASH_SIZE
_ORIENTATION_COUNT = 8  # Bit 0 mirrors the columns, bit 1 mirrors the rows, bit 2 transposes.
_MAX_CANDIDATES_PER_BUCKET = 4
_MAX_COPY_DISTANCE = 56  # In bits of 256. Unrelated images differ in about 128.
_ABSOLUTE_TOLERANCE = 2  # In gray levels, between the thumbnails of two copies.
_RELATIVE_TOLERANCE = 0.2  # In standard deviations of the thumbnail, added to the above.
_CHUNK_SIZE = 2048


class HashMatches(NamedTuple):
    """Pairs of a thumbnail in one `orientation` and a hash, with their Hamming distances."""

    orientation: int
    query_indices: Indices
    hash_indices: Indices
    distances: Indices


def find_copies(
    thumbnails: Thumbnails, references: Thumbnails | None = None
) -> list[tuple[int, int]]:
    """Find the images that are copies of a reference image. Blank images match nothing.

    Args:
        thumbnails: The images to look up.
        references: The images to search. By default, `thumbnails` is searched against itself.

    Returns:
        Sorted (thumbnail index, reference index) pairs: at least one for each image with a copy.
    """
    is_self_search = references is None
    references = thumbnails if references is None else references
    index_by_bytes = {
        reference.tobytes(): index
        for index, reference in enumerate(references)
        if np.ptp(reference) > _ABSOLUTE_TOLERANCE
    }
    pairs = {
        (index, reference_index)
        for index, thumbnail in enumerate(thumbnails)
        if (reference_index := index_by_bytes.get(thumbnail.tobytes())) is not None
    }
    matches = find_near_hashes(thumbnails, compute_hashes(references), _MAX_COPY_DISTANCE)
    for orientation, queries, candidates, _ in matches:
        if is_self_search:
            queries, candidates = queries[queries != candidates], candidates[queries != candidates]
        is_copy = _are_equivalent(_orient(thumbnails[queries], orientation), references[candidates])
        pairs.update(zip(queries[is_copy].tolist(), candidates[is_copy].tolist(), strict=True))
    return sorted(pair for pair in pairs if not is_self_search or pair[0] != pair[1])


def orient_like(
    image: NDArray[np.uint8], thumbnail: NDArray[np.uint8], reference: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Mirror and transpose `image` (H, W) so that its `thumbnail` correlates with `reference`."""
    centered = reference - reference.mean()
    orientation = max(
        range(_ORIENTATION_COUNT),
        key=lambda orientation: np.vdot(_orient(thumbnail[None], orientation)[0], centered),
    )
    return np.ascontiguousarray(_orient(image[None], orientation)[0])


def compute_hashes(thumbnails: Thumbnails) -> Hashes:
    """Compute the 256-bit perceptual hash of each thumbnail."""
    starts = range(0, max(len(thumbnails), 1), _CHUNK_SIZE)
    chunks = (thumbnails[start : start + _CHUNK_SIZE] for start in starts)
    return np.concatenate([_pack_signs(_compute_spectra(chunk)) for chunk in chunks])


def count_set_bits(hashes: Hashes) -> Indices:
    """Count the bits that are 1 in each hash: (N, 16) -> (N,)."""
    return np.bitwise_count(hashes).sum(axis=-1, dtype=np.intp)


def find_near_hashes(
    thumbnails: Thumbnails, hashes: Hashes, max_distance: int
) -> Iterator[HashMatches]:
    """Yield the `hashes` within `max_distance` bits of a thumbnail's, in any of 8 orientations."""
    if not len(hashes):
        return
    buckets = (hashes + _ROW_BUCKET_OFFSETS).ravel()
    members = np.argsort(buckets, kind="stable") // _HASH_SIZE
    bucket_sizes = np.bincount(buckets, minlength=_HASH_SIZE << _HASH_SIZE)
    bucket_starts = np.cumsum(bucket_sizes) - bucket_sizes
    for chunk_start in range(0, len(thumbnails), _CHUNK_SIZE):
        spectra = _compute_spectra(thumbnails[chunk_start : chunk_start + _CHUNK_SIZE])
        for orientation in range(_ORIENTATION_COUNT):
            query_hashes = _pack_signs(_orient_spectra(spectra, orientation))
            query_buckets = (query_hashes + _ROW_BUCKET_OFFSETS).ravel()
            rows, ranks = np.nonzero(
                bucket_sizes[query_buckets][:, None] > np.arange(_MAX_CANDIDATES_PER_BUCKET)
            )
            queries = rows // _HASH_SIZE
            candidates = members[bucket_starts[query_buckets[rows]] + ranks]
            is_near = count_set_bits(query_hashes[queries] ^ hashes[candidates]) <= max_distance
            pair_keys = np.unique((queries * len(hashes) + candidates)[is_near])
            queries, candidates = np.divmod(pair_keys, len(hashes))
            distances = count_set_bits(query_hashes[queries] ^ hashes[candidates])
            yield HashMatches(orientation, chunk_start + queries, candidates, distances)


def _compute_spectra(thumbnails: Thumbnails) -> NDArray[np.float32]:
    return _DCT_BASIS @ thumbnails.astype(np.float32) @ _DCT_BASIS.T


def _pack_signs(spectra: NDArray[np.float32]) -> Hashes:
    # A symmetric image has coefficients of 0, whose signs would depend on rounding errors.
    return np.packbits((spectra > 0.5).reshape(-1, _HASH_SIZE**2), axis=1).view("<u2")


def _orient(thumbnails: Thumbnails, orientation: int) -> Thumbnails:
    thumbnails = thumbnails.swapaxes(1, 2) if orientation & 4 else thumbnails
    return thumbnails[:, :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def _orient_spectra(spectra: NDArray[np.float32], orientation: int) -> NDArray[np.float32]:
    """Apply `_orient` in the DCT domain, where mirroring negates the odd coefficients."""
    spectra = spectra.swapaxes(1, 2) if orientation & 4 else spectra
    row_signs = _MIRROR_SIGNS ** bool(orientation & 2)
    column_signs = _MIRROR_SIGNS ** bool(orientation & 1)
    return spectra * np.outer(row_signs, column_signs)


def _are_equivalent(first: Thumbnails, second: Thumbnails) -> NDArray[np.bool_]:
    """Test pairwise that no pixel differs, after matching brightness and contrast."""
    first_pixels, second_pixels = _smooth_and_center(first), _smooth_and_center(second)
    first_std, second_std = first_pixels.std(axis=1), second_pixels.std(axis=1)
    gains = second_std / np.maximum(first_std, 1e-3)
    max_errors = np.abs(first_pixels * gains[:, None] - second_pixels).max(axis=1)
    tolerances = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * second_std
    return (np.minimum(first_std, second_std) > 1) & (max_errors <= tolerances)


def _smooth_and_center(thumbnails: Thumbnails) -> NDArray[np.floating]:
    # The box filter suppresses aliasing, which differs between resampling methods.
    pixels = (_BOX_FILTER @ thumbnails @ _BOX_FILTER.T).reshape(-1, len(_BOX_FILTER) ** 2)
    return pixels - pixels.mean(axis=1, keepdims=True)
