"""Scoring 19 classes. `tests.benchmarks.semantic` compares this with pyEdgeEval."""

from pathlib import Path

from tests.benchmarks.rows import Job, Row, make_command_job

_CLASS_COUNT = 19
_SIDE_LENGTH = 256


def prepare_eval(directory: Path, image_count: int) -> Job:
    """Write class masks, and their blurred edges as predictions."""
    import numpy as np
    from scipy.ndimage import gaussian_filter

    from edgekit.labels import extract_class_edges
    from tests.miniatures import make_texture, save_image

    values = range(1, _CLASS_COUNT + 1)
    class_ids = make_texture(0, 2 * _SIDE_LENGTH)[:_SIDE_LENGTH, :_SIDE_LENGTH] // 32 + 1
    edges = gaussian_filter(extract_class_edges(class_ids, values) * 255.0, (0, 1.5, 1.5))
    for index in range(image_count):
        save_image(directory / f"labels/{index}.png", class_ids)
        for value, class_edges in zip(values, np.uint8(edges), strict=True):
            save_image(directory / f"maps/class_{value:03}/{index}.png", class_edges)
    class_names = ",".join(f"{value}:{value}" for value in values)
    options = "--class-names", class_names, "--encoding", "regions=outline", "--json"
    return make_command_job("eval", directory / "maps", directory / "labels", *options)


ROWS = [Row("`edgekit eval`, 19 classes", prepare_eval, 5, "images")]
