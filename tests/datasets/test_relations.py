"""Detection of related images by content, and its cache."""

import os

import numpy as np
import pytest
from PIL import Image

from edgekit import Sample
from edgekit.datasets.cache import CACHE_DIRECTORY_VARIABLE
from edgekit.datasets.leaks import find_leaks
from edgekit.datasets.splits import overlaps
from edgekit.datasets.splits.disjoint_sets import DisjointSets
from edgekit.datasets.splits.relations import find_related_pairs
from tests.datasets.fixtures import make_scan, make_tiles
from tests.miniatures import save_image


def save_all(directory, arrays):
    paths = [directory / f"{index}.jpg" for index in range(len(arrays))]
    for path, pixels in zip(paths, arrays, strict=True):
        save_image(path, np.asarray(pixels), quality=80)
    return paths


def find_groups(items):
    """Return the smallest index in each item's group."""
    groups = DisjointSets(len(items), find_related_pairs(items))
    return [groups.find_root(index) for index in range(len(items))]


@pytest.fixture(scope="module")
def photographs(shared_data):
    return sorted((shared_data / "bsds500").rglob("val/*.jpg"))[::5]


@pytest.mark.parametrize(("size", "stride"), [(128, 96), (128, 64), (64, 32)])
def test_overlapping_tiles_are_grouped_by_scan(tmp_path, size, stride):
    scans = [list(make_tiles(make_scan(seed), size, stride).values()) for seed in range(3)]
    tile_count = len(scans[0])
    paths = save_all(tmp_path, [tile for tiles in scans for tile in tiles])
    assert find_groups(paths) == [index // tile_count * tile_count for index in range(len(paths))]


def test_adjacent_tiles_without_overlap_are_unrelated(tmp_path, photographs):
    scans = [make_scan(0), *(np.array(Image.open(path))[:320, :320] for path in photographs)]
    tiles = [tile for scan in scans for tile in make_tiles(scan, 106, 106).values()]
    assert find_related_pairs(save_all(tmp_path, tiles)) == []


TRANSFORMS = {
    "rotate 5": lambda image: image.rotate(5, Image.Resampling.BILINEAR),
    "rotate -15": lambda image: image.rotate(-15, Image.Resampling.BILINEAR, expand=True),
    "mirror and rotate": lambda image: image.transpose(0).rotate(10, Image.Resampling.BICUBIC),
    "crop": lambda image: image.crop((60, 40, 310, 300)),
    "crop and enlarge": lambda image: image.crop((30, 30, 300, 300)).resize((400, 400)),
    "crop and darken": lambda image: image.crop((0, 0, 300, 300)).point(lambda value: 0.7 * value),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_photograph_is_matched_to_original(tmp_path, photographs, transform):
    copies = save_all(tmp_path, [TRANSFORMS[transform](Image.open(path)) for path in photographs])
    leaks = find_leaks(copies, {"test": photographs})
    assert [(leak.image, leak.twin) for leak in leaks] == list(
        zip(copies, photographs, strict=True)
    )


def test_video_frames_are_grouped_by_clip(tmp_path):
    frames = []
    for clip, camera_speed in enumerate((0, 6, 11)):
        background, moving_object = make_scan(clip), make_scan(clip + 10)[:40, :40]
        for time in range(8):
            frame = background[:144, camera_speed * time :][:, :192].copy()
            frame[50:90, 15 * time : 15 * time + 40] = moving_object
            frames.append(frame)
    assert find_groups(save_all(tmp_path, frames)) == [0] * 8 + [8] * 8 + [16] * 8


def test_shared_logo_and_field_of_view_do_not_relate_images(tmp_path):
    is_outside = np.hypot(*(np.indices((192, 192)) - 96)) > 90
    images = [np.where(is_outside, 0, make_scan(seed, 192)) for seed in range(8)]
    for image in images:
        image[120:170, 60:130] = make_scan(99)[:50, :70]
    assert find_related_pairs(save_all(tmp_path, images)) == []


def test_retinas_match_rotated_copies_but_not_each_other(shared_data, tmp_path):
    retinas = [Image.open(path) for path in sorted((shared_data / "drive-sample").rglob("*.tif"))]
    rotated = [retina.rotate(12, Image.Resampling.BILINEAR) for retina in retinas]
    assert find_groups(save_all(tmp_path, retinas + rotated)) == [*range(5)] * 2
    border_tiles = [retina.crop((384, 0, 512, 128)) for retina in retinas]
    assert find_related_pairs(save_all(tmp_path, border_tiles)) == []


@pytest.mark.parametrize("detect_overlaps", [True, False])
def test_copies_are_found_among_similar_real_images(
    shared_data, photographs, tmp_path, detect_overlaps
):
    originals = [
        *photographs,
        *sorted((shared_data / "drive-sample").rglob("*.tif")),
        *sorted((shared_data / "isbi-sample/image").iterdir()),
    ]
    rng = np.random.default_rng(0)
    copies = [tmp_path / f"{index}.{rng.choice(['jpg', 'png', 'webp'])}" for index in range(31)]
    for original, copy in zip(originals, copies, strict=True):
        image = Image.open(original).transpose(int(rng.integers(7)))
        scale = rng.choice([1, 0.5, 0.7])
        image = image.resize((round(image.width * scale), round(image.height * scale)))
        image.save(copy, quality=int(rng.integers(40, 95)), compress_level=0, method=0)
    held_out = {"even": originals[::2], "odd": originals[1::2]}
    leaks = find_leaks(copies, held_out, detect_overlaps=detect_overlaps)
    assert [(leak.image, leak.twin) for leak in leaks] == list(zip(copies, originals, strict=True))


def test_local_difference_is_overlap_but_not_copy(tmp_path):
    defective = make_scan(0)
    defective[100:130, 100:130] += 128
    first, second = save_all(tmp_path, [make_scan(0), defective])
    assert [leak.twin for leak in find_leaks([first], {"test": [second]})] == [second]
    assert find_leaks([first], {"test": [second]}, detect_overlaps=False) == []


def test_blank_tiny_and_unreadable_images_match_nothing(tmp_path):
    shapes = (96, 96), (96, 96), (1, 1), (3, 900)
    paths = save_all(tmp_path, [np.zeros(shape, np.uint8) for shape in shapes])
    (tmp_path / "text.jpg").write_text("<html>")
    assert find_related_pairs([*paths, tmp_path / "text.jpg", tmp_path / "missing.jpg"]) == []


def test_in_memory_sources_with_five_channels_are_compared():
    class ArraySource:
        name = "array"

        def __init__(self, gray):
            self.sample = Sample(np.dstack([gray] * 5), np.zeros((3, 1, *gray.shape), bool))

        def read(self):
            return self.sample

    tiles = make_scan(0)[:128, :128], make_scan(1)[:128, :128], make_scan(0)[:128, 64:192]
    assert find_groups(list(map(ArraySource, tiles))) == [0, 1, 0]


class TestCache:
    @pytest.fixture
    def paths(self, tmp_path, monkeypatch):
        monkeypatch.setenv(CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))
        paths = [tmp_path / f"{name}.bmp" for name in "abc"]  # Equal in size, whatever the pixels.
        for path, (seed, left) in zip(paths, [(0, 0), (0, 64), (1, 0)], strict=True):
            save_image(path, make_scan(seed)[:128, left : left + 128])
        return paths

    @pytest.fixture
    def searches(self, monkeypatch):
        calls, find_overlaps = [], overlaps.find_overlaps
        monkeypatch.setattr(
            overlaps, "find_overlaps", lambda items: calls.append(items) or find_overlaps(items)
        )
        return calls

    def test_unchanged_files_are_searched_once_in_any_order(self, paths, searches):
        assert find_groups(paths) == [0, 0, 2]
        assert find_groups([*paths[::-1], paths[2]]) == [0, 1, 1, 0]
        assert len(searches) == 1

    def test_rewrite_with_equal_size_and_modification_time_is_detected(self, paths):
        assert find_groups(paths) == [0, 0, 2]
        status = paths[1].stat()
        save_image(paths[1], make_scan(1)[:128, 64:192])
        os.utime(paths[1], ns=(status.st_atime_ns, status.st_mtime_ns))
        assert find_groups(paths) == [0, 1, 1]

    @pytest.mark.parametrize("length", [0, 30, -3])
    def test_truncated_entry_is_recomputed_and_replaced(self, paths, searches, tmp_path, length):
        find_groups(paths)
        (entry,) = (tmp_path / "cache/overlaps").iterdir()
        entry.write_bytes(entry.read_bytes()[:length])
        assert find_groups(paths) == find_groups(paths) == [0, 0, 2]
        assert len(searches) == 2

    def test_unwritable_directory_falls_back_to_memory(self, paths, searches, tmp_path):
        (tmp_path / "cache").write_text("a file in place of the directory")
        assert find_groups(paths) == find_groups(paths) == [0, 0, 2]
        assert len(searches) == 1
