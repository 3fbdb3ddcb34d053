"""Faults that scores do not show: a preferred line direction, and a response at one border.

    python -m tests.benchmarks.appearance IMAGE_DIRECTORY MODEL...

It prints, for each model, the fraction of steps between neighboring line pixels that are
horizontal or vertical over evenly rotated images. With no preferred direction, that is .586. It
also prints the mean of the map in each border, over the images and their mirror images, where
the left and the right border should agree.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import edgekit
from edgekit.ops.thinning import thin

ANGLES = range(0, 90, 15)
BORDER_WIDTH = 2


def crop_rotated(image, angle):
    """Return the largest central square that lies inside `image` at any angle."""
    side_length = int(min(image.size) / 2**0.5)
    left, top = ((length - side_length) // 2 for length in image.size)
    rotated = image.rotate(angle, Image.Resampling.BICUBIC)
    return rotated.crop((left, top, left + side_length, top + side_length))


def count_steps(lines):
    """Return the numbers of axial and of diagonal pairs of neighboring pixels."""
    axial = (lines[1:] & lines[:-1]).sum() + (lines[:, 1:] & lines[:, :-1]).sum()
    diagonal = (lines[1:, 1:] & lines[:-1, :-1]).sum() + (lines[1:, :-1] & lines[:-1, 1:]).sum()
    return axial, diagonal


def measure_axial_fraction(model, images):
    maps = (model(crop_rotated(image, angle)) for image in images for angle in ANGLES)
    axial, diagonal = np.sum([count_steps(thin(map_ >= model.threshold)) for map_ in maps], 0)
    return axial / (axial + diagonal)


def measure_border_means(model, images):
    """Return the mean of the left and of the right border, and of the columns next to each."""
    column_means = np.mean(
        [
            model(np.ascontiguousarray(pixels)).mean(0)[np.r_[:16, -16:0]]
            for image in images
            for pixels in (np.asarray(image), np.asarray(image)[:, ::-1])
        ],
        0,
    )
    return {
        "left": column_means[:BORDER_WIDTH].mean(),
        "right": column_means[-BORDER_WIDTH:].mean(),
        "inner": column_means[8:-8].mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--no-direction", action="store_true", help="measure only the borders")
    options = parser.parse_args()
    images = [Image.open(path).convert("RGB") for path in sorted(options.directory.iterdir())]
    for name in options.models:
        model = edgekit.load(name)
        results = measure_border_means(model, images)
        if not options.no_direction:
            results["axial"] = measure_axial_fraction(model, images)
        print(name, *(f"{key} {value:.4f}" for key, value in results.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main()
