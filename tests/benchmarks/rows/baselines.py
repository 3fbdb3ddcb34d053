"""The `canny` model, against the libraries' Canny at each threshold of the same curve."""

import numpy as np

from tests.benchmarks.rows import Row

_THRESHOLD_COUNT = 99


def make_images(count):
    from skimage.data import astronaut

    return [np.roll(astronaut()[:321, :481], index, axis=1) for index in range(count)]


def prepare_canny(directory, count):
    import edgekit

    model, images = edgekit.load("canny"), make_images(count)
    return lambda: list(model.many(images))


def prepare_opencv_sweep(directory, count):
    import cv2

    images = make_images(count)

    def count_thresholds(image):
        blurred = cv2.GaussianBlur(image, (0, 0), 2)
        gradients = [cv2.Sobel(blurred, cv2.CV_16S, *order) for order in ((1, 0), (0, 1))]
        counts = np.zeros(image.shape[:2], np.uint8)
        for high in np.linspace(4, 380, _THRESHOLD_COUNT):
            counts += cv2.Canny(*gradients, 0.4 * high, high, L2gradient=True) & 1
        return counts

    return lambda: list(map(count_thresholds, images))


ROWS = [
    Row(
        '`load("canny").many`',
        prepare_canny,
        4,
        "images",
        f"OpenCV at {_THRESHOLD_COUNT} thresholds",
        prepare_opencv_sweep,
    )
]
