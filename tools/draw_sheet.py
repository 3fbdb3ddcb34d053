"""Draw a model's maps of a fixed set of varied images, to judge the model and for its card.

usage: python tools/draw_sheet.py GB82_DIRECTORY MODEL docs/pictures/sheet-NAME.png

The images are from Gianni Rosato's GB82 set (CC0), https://github.com/gianni-rosato/gb82-image-set.
With the model `images`, the sheet shows the images themselves.
"""

from pathlib import Path

import numpy as np
import typer
from PIL import Image

import edgekit

IMAGE_NAMES = ("dog", "baby", "guitar", "flowers", "city", "house", "path", "waves")
COLUMN_COUNT = 4
PANEL_SIZE = 384
GAP = 4


def main(gb82_directory: Path, model_name: str, output_path: Path) -> None:
    model = None if model_name == "images" else edgekit.load(model_name)
    pitch, row_count = PANEL_SIZE + GAP, len(IMAGE_NAMES) // COLUMN_COUNT
    sheet = Image.new("RGB", (COLUMN_COUNT * pitch - GAP, row_count * pitch - GAP), "gray")
    for index, name in enumerate(IMAGE_NAMES):
        image = Image.open(gb82_directory / "png" / f"{name}-lossless.png").convert("RGB")
        panel = image.resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.LANCZOS)
        if model:
            # The stored threshold is drawn as middle gray, whatever the model's calibration.
            darkness = np.interp(model(panel), (0, model.threshold, 1), (0, 128, 255))
            panel = Image.fromarray((255 - darkness).astype(np.uint8))
        row, column = divmod(index, COLUMN_COUNT)
        sheet.paste(panel, (column * pitch, row * pitch))
    if model:
        sheet.quantize(8).save(output_path, optimize=True)
    else:
        sheet.reduce(2).save(output_path, quality=80)


if __name__ == "__main__":
    typer.run(main)
