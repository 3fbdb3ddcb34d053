"""Small synthetic predictions and labels for the scoring tests."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.draw import circle_perimeter, disk


def make_circle_pair(seed, noise=0.3, filled=False, shape=(48, 64)):
    """Return a blurred, noisy uint8 (H, W) map of a circle, and its bool (1, H, W) labels."""
    rng = np.random.default_rng(seed)
    y, x, radius = rng.integers((20, 20, 8), (28, 44, 15)).tolist()
    label = np.zeros(shape, bool)
    label[disk((y, x), radius) if filled else circle_perimeter(y, x, radius)] = True
    signal, clutter = gaussian_filter(label * 1.0, 1), gaussian_filter(rng.random(shape) ** 8, 1)
    values = signal / signal.max() + 3 * noise * clutter
    return (255 * values / values.max()).astype(np.uint8), label[None]


def write_circle_pairs(root, names="abc", **options):
    """Write one pair for each name, and return the directories `root/maps` and `root/labels`."""
    for seed, name in enumerate(names):
        prediction, labels = make_circle_pair(seed, **options)
        for directory_name, pixels in (("maps", prediction), ("labels", labels[0])):
            path = root / directory_name / f"{name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return root / "maps", root / "labels"


def make_cases(pairs):
    """Wrap (prediction, labels) or (prediction, labels, ignore) tuples as cases named by index."""
    from edgekit.scoring.evaluation import Case

    return [Case(str(index), lambda pair=pair: pair) for index, pair in enumerate(pairs)]
