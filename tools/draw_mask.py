"""Write docs/pictures/mask.png. The argument is a checkpoint from the DRIVE command in masks.md."""

import sys

import numpy as np
from draw_uses import create_panels, save_figure
from PIL import Image
from scipy.ndimage import binary_erosion
from skimage import data

import edgekit

DRIVE_DIAMETER = 560


def main() -> None:
    image = np.array(Image.fromarray(data.retina()).resize((DRIVE_DIAMETER, DRIVE_DIAMETER)))
    field_of_view = binary_erosion(image[..., 0] > 30, iterations=3)
    save_figure(
        create_panels(image, 255 * edgekit.load(sys.argv[1])(image) * field_of_view), "mask"
    )


if __name__ == "__main__":
    main()
