"""The accuracy of the default model's lines, and their cost relative to its map.

    python -m tests.benchmarks.lines [pieces] [points] [enlarged] [speed] [--split val]

Choose settings only with `--split val`: the 30 images that the model did not train on.
Times are CPU times on one thread.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import feature

import edgekit
from edgekit.datasets.benchmarks.edges import BSDS500
from edgekit.images import quantize
from edgekit.scoring.counts import count_matches
from edgekit.scoring.curves import find_best_point
from tests.benchmarks.commands import DATA, run_and_measure
from tests.scenes import (
    find_pixel_coordinates,
    make_disc_distance,
    make_half_plane_distance,
    render_scene,
)


def read_samples(split, step=1):
    sources = BSDS500("edge", DATA / "bsds500").sources(split)
    return (source.read() for source in sources[70 if split == "val" else 0 :: step])


def count_map_matches(edges, labels, thresholds=99, thin=False):
    options = {"tolerance": 0.0075, "thresholds": thresholds, "thin": thin}
    return count_matches(quantize(edges), labels, **options)


def upsample_image(factor, image):
    return np.array(Image.fromarray(image).resize([factor * n for n in image.shape[1::-1]]))


def measure_components(model, split):
    postprocessor, ods, totals, sizes = model.create_postprocessor(), 0, {}, {}
    for sample in read_samples(split):
        prediction = model.predict_image(sample.photo)
        ods += count_map_matches(prediction.crisp, sample.labels)
        binary_map = model.create_postprocessor(threshold=model.threshold).compute_map(prediction)
        for name, mask in (
            ("binary map", binary_map),
            ("lines", postprocessor.compute_lines(prediction)),
        ):
            totals[name] = totals.get(name, 0) + count_map_matches(
                mask, sample.labels, thresholds=1
            )
            component_ids = ndimage.label(mask, np.ones((3, 3)))[0]
            sizes.setdefault(name, []).append(np.bincount(component_ids.ravel())[1:])
    print(f"The map's ODS is {find_best_point(ods).f:.4f}.")
    for name, total in totals.items():
        component_sizes = np.concatenate(sizes[name])
        print(
            f"{name}: F {find_best_point(total).f:.4f}, "
            f"{len(component_sizes) / len(sizes[name]):.1f} components per image, "
            f"{(component_sizes <= 3).mean():.1%} of at most 3 pixels"
        )


def measure_point_errors(model, _):
    """Canny uses the best of three sigmas. Points over 3 pixels from the edge count as outliers."""
    for blur, noise in (0, 0), (0, 10), (2, 0), (2, 10), (2, 20), (3, 20):
        rng, errors = np.random.default_rng(0), []
        for seed in range(12):
            x, y, radius, angle = rng.uniform((120, 95, 20, 0), (130, 105, 70, 2 * np.pi))
            edge = (
                make_disc_distance(x, y, radius)
                if seed % 2
                else make_half_plane_distance(x, y, angle)
            )
            image = render_scene(edge, (200, 250), blur, noise, seed)
            canny_results = (
                feature.canny(image[..., 0] / 255, sigma, 0.1, 0.15) for sigma in (1, 2, 3)
            )
            point_sets = (
                np.vstack([line.points for line in model.trace(image)]),
                *map(find_pixel_coordinates, canny_results),
            )
            errors.append([abs(edge(*coordinates.T)) for coordinates in point_sets])
        edgekit_stats, *canny_results = (
            (np.sqrt(np.mean(distances[distances < 3] ** 2)), np.mean(distances >= 3))
            for distances in map(np.concatenate, zip(*errors, strict=True))
        )
        summaries = [
            "{:.2f} px RMS, {:.1%} outliers".format(*stats)
            for stats in (edgekit_stats, min(canny_results))
        ]
        print(f"blur {blur}, noise {noise}: {summaries[0]}; Canny {summaries[1]}")


def score_upscaled_images(model, split):
    """Each map is max-pooled to the labels' size, and thinned."""
    totals = dict.fromkeys((1, 2, 6), 0)
    for sample in read_samples(split, step=4):
        for factor in totals:
            edges = model(upsample_image(factor, sample.photo))
            edges = edges.reshape(len(sample.photo), factor, -1, factor).max(axis=(1, 3))
            totals[factor] += count_map_matches(edges, sample.labels, thin=factor > 1)
    for factor, total in totals.items():
        print(f"enlarged {factor} times: ODS {find_best_point(total).f:.4f}")


def measure_cpu_seconds(function, *arguments, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def measure_speed(model, split):
    images = [sample.photo for sample in read_samples(split, step=10)]
    native = edgekit.load(device="cpu", detail="native")
    cases = {
        "original size": (model, images[0]),
        "enlarged 6 times": (model, upsample_image(6, images[0])),
        "enlarged 12 times": (model, upsample_image(12, images[0])),
        "native, 2 x 2 copies": (native, np.tile(images[0], (2, 2, 1))),
        "native, 6 x 6 copies": (native, np.tile(images[0], (6, 6, 1))),
    }
    for name, (predictor, image) in cases.items():
        prediction = predictor.predict_image(image)
        repeats = 1 if image.size > 1e7 and predictor is native else 5
        network = measure_cpu_seconds(predictor.predict_image, image, repeats=repeats)
        postprocessor = predictor.create_postprocessor()
        map_seconds, lines, trace = (
            network + measure_cpu_seconds(postprocess, prediction)
            for postprocess in (
                postprocessor.compute_map,
                postprocessor.compute_lines,
                postprocessor.trace_polylines,
            )
        )
        print(
            f"{name}, {image.size / 3e6:.1f} MP: map {map_seconds * 1e3:.0f} ms, lines "
            f"{lines / map_seconds:.2f} times that, trace {trace / map_seconds:.2f}"
        )
    measure_command_speed(
        {"1 image": images[:1], "20 images": images, "12.5 MP": [upsample_image(9, images[0])]}
    )


def measure_command_speed(cases):
    for name, images in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            for index, image in enumerate(images):
                Image.fromarray(image).save(Path(directory, f"{index}.jpg"))
            command = (
                sys.executable,
                "-m",
                "edgekit",
                "predict",
                directory,
                "--out",
                f"{directory}/out",
            )
            map_seconds, lines, svg = (
                min(run_and_measure(*command, *options).cpu_seconds for _ in range(2))
                for options in ([], ["--lines"], ["--format", "svg"])
            )
        print(
            f"command, {name}: map {map_seconds:.2f} s, --lines {lines / map_seconds:.2f} "
            f"times that, svg {svg / map_seconds:.2f}"
        )


if __name__ == "__main__":
    parts = {
        "pieces": measure_components,
        "points": measure_point_errors,
        "enlarged": score_upscaled_images,
        "speed": measure_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    edgekit.tune_allocator()
    for name in options.parts:
        parts[name](edgekit.load(device="cpu"), options.split)
