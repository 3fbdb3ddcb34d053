"""Measure the search for related images: its recall, its false alarms and its CPU time.

    python -m tests.benchmarks.leaks recall DIRECTORY [--tile 128] [--distractors DIRECTORY]
    python -m tests.benchmarks.leaks frames DIRECTORY
    python -m tests.benchmarks.leaks pairs DIRECTORY [--tile 128] [--sheet pairs.png]
    python -m tests.benchmarks.leaks cost DIRECTORY

`recall` derives tiles, crops and rotated copies from the images under DIRECTORY, saves them as JPEG
under random names, and counts the related pairs that end up in one group. `frames` does so for
consecutive frames, with a subdirectory for each video. `pairs` lists the pairs that are flagged
among the images, or among their non-overlapping tiles. `cost` times the search on a quarter, half
and all of the images, against decoding them once.
"""

import argparse
import os
import random
import tempfile
import time
from functools import partial
from itertools import combinations, product
from pathlib import Path

from PIL import Image, ImageOps

from edgekit.datasets.cache import CACHE_DIRECTORY_VARIABLE
from edgekit.datasets.splits.disjoint_sets import DisjointSets
from edgekit.datasets.splits.relations import find_related_pairs
from edgekit.images import find_images, read_image

SHEET_CELL_SIZE, SHEET_PAIRS_PER_ROW = 160, 5


def make_tiles(image, rng, size, overlap):
    """Return the tiles of `image`, and the index pairs that share a quarter of their area."""
    stride = round(size * (1 - overlap))
    corners = list(product(*(range(0, length - size + 1, stride) for length in image.size)))
    tiles = [image.crop((x, y, x + size, y + size)) for x, y in corners]
    pairs = [
        (first, second)
        for (first, (x1, y1)), (second, (x2, y2)) in combinations(enumerate(corners), 2)
        if max(size - abs(x1 - x2), 0) * max(size - abs(y1 - y2), 0) >= size * size / 4
    ]
    return tiles, pairs


def make_rotated_copy(image, rng):
    angle, expand = rng.uniform(-15, 15), rng.random() < 0.5
    return [image, image.rotate(angle, Image.Resampling.BILINEAR, expand)], [(0, 1)]


def make_crop(image, rng, resize):
    fraction = rng.uniform(0.5, 0.95)
    width, height = (round(length * fraction) for length in image.size)
    x, y = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    crop = image.crop((x, y, x + width, y + height))
    return [image, crop.resize(image.size) if resize else crop], [(0, 1)]


def write_variants(originals, make_variants, directory):
    """Return the paths written, the index of each one's original, and the related index pairs."""
    rng = random.Random(0)
    paths, origins, expected_pairs = [], [], []
    for origin, original in enumerate(originals):
        variants, pairs = make_variants(Image.fromarray(read_image(original)), rng)
        expected_pairs += [(len(paths) + first, len(paths) + second) for first, second in pairs]
        for variant in variants:
            paths.append(directory / f"{rng.getrandbits(64):016x}.jpg")
            origins.append(origin)
            variant.save(paths[-1], quality=rng.randint(70, 95))
    return paths, origins, expected_pairs


def measure_recall(originals, options, directory):
    distractors = find_images(options.distractors) if options.distractors else []
    scenarios = {
        "tiles, overlap 1/4": partial(make_tiles, size=options.tile or 128, overlap=0.25),
        "tiles, overlap 1/2": partial(make_tiles, size=options.tile or 128, overlap=0.5),
        "rotated copies": make_rotated_copy,
        "crops": partial(make_crop, resize=False),
        "enlarged crops": partial(make_crop, resize=True),
    }
    for title, make_variants in scenarios.items():
        if not title.startswith(options.only):
            continue
        paths, origins, expected_pairs = write_variants(originals, make_variants, directory)
        actual_pairs = find_related_pairs([*paths, *distractors])
        root = DisjointSets(len(paths) + len(distractors), actual_pairs).find_root
        grouped_count = sum(root(first) == root(second) for first, second in expected_pairs)
        cross_count = sum(
            origins[first] != origins[second]
            for first, second in actual_pairs
            if max(first, second) < len(paths)
        )
        print(
            f"{title}: {grouped_count:,} of {len(expected_pairs):,} pairs grouped "
            f"({grouped_count / len(expected_pairs):.1%}), {cross_count} links between originals"
        )


def measure_frame_recall(paths, options, directory):
    root = DisjointSets(len(paths), find_related_pairs(paths)).find_root
    starts = [
        index for index in range(len(paths) - 1) if paths[index].parent == paths[index + 1].parent
    ]
    grouped_count = sum(root(index) == root(index + 1) for index in starts)
    cross_count = sum(paths[root(index)].parent != path.parent for index, path in enumerate(paths))
    print(
        f"{grouped_count:,} of {len(starts):,} consecutive frames grouped "
        f"({grouped_count / len(starts):.1%}), {cross_count} grouped with another video"
    )


def list_pairs(paths, options, directory):
    names = paths
    if options.tile:
        make_variants = partial(make_tiles, size=options.tile, overlap=0)
        paths, origins, _ = write_variants(paths, make_variants, directory)
        names = [f"tile {index} of {names[origin].name}" for index, origin in enumerate(origins)]
    pairs = sorted({tuple(sorted(pair)) for pair in find_related_pairs(paths)})
    print(f"{len(pairs)} pairs among {len(paths):,} images")
    for first, second in pairs:
        print(f"{names[first]}\t{names[second]}")
    if options.sheet and pairs:
        draw_sheet([(paths[first], paths[second]) for first, second in pairs]).save(options.sheet)


def draw_sheet(pairs):
    size, pair_width = SHEET_CELL_SIZE, 2 * SHEET_CELL_SIZE + 12
    row_count = (len(pairs) - 1) // SHEET_PAIRS_PER_ROW + 1
    sheet = Image.new("RGB", (SHEET_PAIRS_PER_ROW * pair_width, row_count * (size + 4)), "white")
    for index, pair in enumerate(pairs):
        row, column = divmod(index, SHEET_PAIRS_PER_ROW)
        for side, path in enumerate(pair):
            cell = ImageOps.contain(Image.fromarray(read_image(path)), (size - 2, size))
            sheet.paste(cell, (column * pair_width + side * size, row * (size + 4)))
    return sheet


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_cost(paths, options, directory):
    for stride in (4, 2, 1):
        subset = paths[::stride]
        decoding = sum(measure_cpu_seconds(read_image, path) for path in subset)
        search, repeat = (measure_cpu_seconds(find_related_pairs, subset) for _ in range(2))
        print(
            f"{len(subset):7,} images: decoding {decoding:.1f} s, search {search:.1f} s "
            f"({search / decoding:.1f} x, {search / len(subset) * 1000:.2f} ms each), "
            f"cached {repeat:.2f} s"
        )


def main():
    commands = {
        "recall": measure_recall,
        "frames": measure_frame_recall,
        "pairs": list_pairs,
        "cost": measure_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--glob", default="*", help="use only the images whose paths match")
    parser.add_argument("--limit", type=int, help="use only the first so many images")
    parser.add_argument("--tile", type=int, help="the side length of tiles, in pixels")
    parser.add_argument("--only", default="", help="run the scenarios whose titles start so")
    parser.add_argument("--distractors", type=Path, help="unrelated images to search among too")
    parser.add_argument("--sheet", type=Path, help="a PNG file that shows the flagged pairs")
    options = parser.parse_args()
    paths = [path for path in find_images(options.directory) if path.match(options.glob)]
    with tempfile.TemporaryDirectory() as name:
        os.environ[CACHE_DIRECTORY_VARIABLE] = name
        commands[options.command](paths[: options.limit], options, Path(name))


if __name__ == "__main__":
    main()
