"""A digest of a data set's contents, which tells whether data changed under the same names."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.datasets.base import Dataset, Source
from edgekit.datasets.cache import load_or_compute
from edgekit.datasets.pairing import Pair
from edgekit.errors import EdgekitError
from edgekit.labels.files import get_container_path


def compute_sources_digest(dataset: Dataset, sources: Sequence[Source]) -> str:
    """Compute a SHA-256 digest that changes if `sources` would return other samples.

    For a `Pair` it covers the bytes of its files and the settings that decode them. That is
    cheaper than decoding, independent of the decoder's version, and cached while the files are
    unchanged. Another source is read if it is repeatable. Only the name is covered if it is not,
    or if the data set is generated from its recipe options.

    Args:
        dataset: The data set that `sources` belong to.
        sources: The sources, in order.

    Returns:
        64 hexadecimal digits.
    """
    encoding = dataset.get_label_encoding()
    settings = (
        sorted(encoding.to_dict().items()) if encoding else None,
        [float(value) for value in dataset.get_sensor_range() or ()],
        [source.name for source in sources],
    )
    digest = hashlib.sha256(ascii(settings).encode())
    if band_config := dataset.get_band_config():
        digest.update(band_config.model_dump_json(exclude={"extra_files"}).encode())
    if pairs := [source for source in sources if isinstance(source, Pair)]:
        paths = [path for pair in pairs for path in _iterate_paths(pair)]
        structure = [(len(pair.labels), bool(pair.mask), pair.bands) for pair in pairs]
        files_digest = load_or_compute("digests", paths, "sha256", lambda: _hash_files(paths))
        digest.update(ascii((structure, files_digest)).encode())
    if not dataset.is_generated:
        in_memory_sources = [
            source
            for source in sources
            if not isinstance(source, Pair) and getattr(source, "is_repeatable", False)
        ]
        for sample_digest in map_in_threads(_hash_sample, in_memory_sources):
            digest.update(sample_digest)
    return digest.hexdigest()


def _iterate_paths(pair: Pair) -> Iterator[Path]:
    for file in (pair.image, *pair.labels, pair.mask, *pair.extra_files):
        if file is not None:
            yield get_container_path(file)


def _hash_files(paths: Sequence[Path]) -> str:
    unique_paths = list(dict.fromkeys(paths))  # A stack or a COCO file serves many sources.
    results = track_progress(map_in_threads(_hash_file, unique_paths), len(unique_paths), "Hashing")
    digest_by_path = dict(zip(unique_paths, results, strict=True))
    return hashlib.sha256(b"".join(digest_by_path[path] for path in paths)).hexdigest()


def _hash_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.") from None


def _hash_sample(source: Source) -> bytes:
    sample, digest = source.read(), hashlib.sha256()
    for array in (sample.photo, sample.labels, sample.ignore):
        digest.update(
            b"None" if array is None else ascii(np.shape(array)).encode() + array.tobytes()
        )
    return digest.digest()
