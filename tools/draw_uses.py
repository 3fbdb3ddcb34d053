"""Write docs/pictures/ from the results of the examples in docs/uses.md."""

import re
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

DOCS = Path(__file__).resolve().parents[1] / "docs"
PANEL_SIZE = 280


def run_examples() -> dict[str, Any]:
    namespace: dict[str, Any] = {}
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / "uses.md").read_text(), re.M | re.S)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        exec("".join(blocks), namespace)
    return namespace


def create_panels(*images: Any) -> list[Axes]:
    """Create one row of axes that show `images`, each RGB or 8-bit grayscale."""
    figure = Figure((len(images) * PANEL_SIZE / 100, PANEL_SIZE / 100), dpi=100)
    axes = list(figure.subplots(1, len(images)))
    figure.subplots_adjust(0, 0, 1, 1, wspace=0.02)
    for panel, image in zip(axes, images, strict=True):
        panel.imshow(image, cmap="gray", vmin=0, vmax=255)
        panel.set_axis_off()
    return axes


def save_figure(axes: list[Axes], name: str) -> None:
    path = DOCS / "pictures" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    cast(Figure, axes[0].figure).savefig(path)
    Image.open(path).convert("RGB").quantize(64).save(path, optimize=True)


def main() -> None:
    variables = run_examples()
    image = variables["photo"]
    axes = create_panels(image, np.full(image.size, 255))
    for line in variables["model"].trace(image, simplify=0.5):
        axes[1].plot(*line.points.T, color="black", linewidth=0.6, scalex=False, scaley=False)
    save_figure(axes, "plotter")

    axes = create_panels(variables["part"], variables["part"])
    axes[0].plot(*variables["outline"].T, color="red", linewidth=0.8)
    axes[1].plot(*variables["outline"].T, "o-", color="red", linewidth=0.8, markersize=3)
    axes[1].set(xlim=(92, 112), ylim=(49, 29))
    save_figure(axes, "diameter")

    # Downscaling by 4 dims one-pixel lines, so their intensity is multiplied by 3.
    hard = (
        np.asarray(variables["hard"].resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.BOX)) * 3.0
    )
    save_figure(
        create_panels(hard.clip(0, 255).astype(np.uint8), variables["soft"]), "conditioning"
    )

    maps = (
        variables["edges"](variables[name]).detach()[0, 0]
        for name in ("target", "blurred", "restored")
    )
    save_figure(create_panels(*(255 * edge_map for edge_map in maps)), "loss")


if __name__ == "__main__":
    main()
