"""A data set's labels are read back unchanged from every supported format."""

import base64
import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask
from scipy import sparse

from edgekit.labels import Encoding
from tests.labels.label_sets import (
    HEIGHT,
    NAMES,
    SIZE,
    WIDTH,
    append_coco_image,
    assign_values_by_row,
    encode_run_lengths,
    make_label,
    read_label_set,
    write_labelme,
)
from tests.miniatures import make_cell_array, save_mat

VOC_PALETTE = {1: (128, 0, 0), 7: (128, 128, 128), 9: (192, 0, 0), 15: (192, 128, 128)}


def make_image_writer(suffix, render, palette=None, **options):
    def write(path, mask):
        image = Image.fromarray(render(mask))
        if palette:
            image.putpalette([level for i in range(256) for level in palette.get(i, (0, 0, 0))])
        image.save(path.with_name(path.name + suffix), **options)

    return write


def make_color_renderer(foreground, background):
    return lambda mask: np.where(mask[..., None], foreground, background).astype(np.uint8)


def make_gray_renderer(foreground, background=0, dtype=np.uint8):
    return lambda mask: np.where(mask, foreground, background).astype(dtype)


def make_class_renderer(values, dtype=np.uint8):
    return lambda mask: assign_values_by_row(mask, values).astype(dtype)


def make_tiff_writer(render, **options):
    return lambda path, mask: tifffile.imwrite(f"{path}.tif", render(mask), **options)


def make_mat_writer(**renderers):
    return lambda path, mask: save_mat(
        path.with_suffix(".mat"), **{name: render(mask) for name, render in renderers.items()}
    )


def make_coco_writer(encode):
    return lambda path, mask: append_coco_image(
        path.parent, path.name, [{"segmentation": encode(mask)}]
    )


def make_labelme_writer(make_shapes):
    return lambda path, mask: write_labelme(path.with_suffix(".json"), make_shapes(mask))


def make_cvat_writer(make_shapes):
    def write(path, mask):
        file = path.with_name("annotations.xml")
        text = file.read_text() if file.exists() else "<annotations></annotations>"
        attributes = f'name="{path.name}.jpg" width="{WIDTH}" height="{HEIGHT}"'
        image = f"<image {attributes}>{''.join(make_shapes(mask))}</image>"
        file.write_text(text.replace("</annotations>", f"{image}</annotations>"))

    return write


def write_yolo(path, mask):
    rows = (np.reshape(polygon, (-1, 2)) / (WIDTH, HEIGHT) for polygon in make_row_polygons(mask))
    lines = ("0 " + " ".join(f"{value:.6f}" for value in row.flat) + "\n" for row in rows)
    path.with_suffix(".txt").write_text("".join(lines))


def compress_run_lengths(mask):
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
    return {"size": SIZE, "counts": counts.decode()}


def find_row_runs(mask):
    """Return (y, start, stop) for each horizontal run of foreground. `stop` is exclusive."""
    changes = np.argwhere(np.diff(mask, prepend=False, append=False))
    return [(int(y), int(start), int(stop)) for (y, start), (_, stop) in changes.reshape(-1, 2, 2)]


def make_row_polygons(mask):
    return [[x0, y, x1, y, x1, y + 1, x0, y + 1] for y, x0, x1 in find_row_runs(mask)]


def make_labelme_mask_shapes(mask):
    """Embed the mask at an offset, and add points for the pixels outside of that crop."""
    Image.fromarray(mask[2:, 3:]).save(stream := io.BytesIO(), "PNG")
    crop = {"label": "x", "shape_type": "mask", "points": [[3, 2], [WIDTH - 1, HEIGHT - 1]]}
    points = [
        {"label": "x", "shape_type": "point", "points": [[x, y]]}
        for y, x in np.argwhere(mask).tolist()
        if y < 2 or x < 3
    ]
    return [crop | {"mask": base64.b64encode(stream.getvalue()).decode()}, *points]


def make_cvat_mask_shapes(mask):
    rows, columns = np.nonzero(mask)
    crop = mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    counts = ", ".join(map(str, encode_run_lengths(crop, order="C")))
    box = f'left="{columns.min()}" top="{rows.min()}" width="{crop.shape[1]}" height="{len(crop)}"'
    return [f'<mask label="x" rle="{counts}" {box}/>']


render_white = make_gray_renderer(255)
render_red = make_color_renderer((255, 0, 0), (0, 0, 0))
WRITERS = {
    **{
        suffix: make_image_writer(suffix, render_white)
        for suffix in (".png", ".gif", ".pgm", ".bmp", ".tif", ".jpg", ".avif")
    },
    **{
        f"postfix {postfix}": make_image_writer(f"{postfix}.png", render_white)
        for postfix in ("_gt", "-Mask", ".jpg")
    },
    "1-bit": make_image_writer(".pbm", np.asarray),
    "fax": make_image_writer(".tif", np.asarray, compression="group4"),
    "0 and 1": make_image_writer(".png", make_gray_renderer(1)),
    "1 and 2": make_image_writer(".png", make_gray_renderer(2, 1)),
    "16-bit": make_image_writer(".png", make_gray_renderer(65535, dtype=np.uint16)),
    "16-bit RGB": lambda path, mask: cv2.imwrite(
        f"{path}.png", np.uint16(np.dstack([mask] * 3) * 255)
    ),
    "red": make_image_writer(".ppm", render_red),
    "red GIF": make_image_writer(".gif", render_red),
    "lossless WebP": make_image_writer(".webp", make_color_renderer((0, 9, 0), 0), lossless=True),
    "translucent": make_image_writer(".png", make_color_renderer((0, 255, 0, 90), (7, 7, 7, 0))),
    "RGBA TIFF": make_tiff_writer(make_color_renderer((0, 255, 0, 255), 0)),
    "two colors": make_image_writer(
        ".png",
        lambda mask: np.uint8([[0, 0, 0], [0, 0, 90], [255, 255, 0]])[
            assign_values_by_row(mask, [1, 2])
        ],
    ),
    "dark JPEG": make_image_writer(".jpg", make_gray_renderer(100), quality=90),
    "class ids": make_image_writer(".png", make_class_renderer([1, 7, 12, 19])),
    "instance ids": make_image_writer(".png", make_class_renderer([300, 301, 1000], np.uint16)),
    "palette": make_image_writer(".png", make_class_renderer(list(VOC_PALETTE)), VOC_PALETTE),
    "palette with a colored background": make_image_writer(
        ".png", make_class_renderer(list(VOC_PALETTE)), VOC_PALETTE | {0: (68, 1, 84)}
    ),
    "palette with a white background": make_image_writer(
        ".png", make_gray_renderer(1), {0: (255, 255, 255), 1: (200, 0, 0)}
    ),
    "quantizer palette": make_image_writer(
        ".png",
        lambda mask: np.uint8(2 - assign_values_by_row(mask, [1, 2])),
        {0: (200, 0, 0), 1: (0, 0, 99)},
    ),
    "bool TIFF": make_tiff_writer(np.asarray),
    "float64": make_tiff_writer(make_gray_renderer(1, dtype=float)),
    "int32": make_tiff_writer(make_gray_renderer(70000, dtype=np.int32), compression="lzw"),
    "nodata 0": make_tiff_writer(make_gray_renderer(1), extratags=[(42113, "s", 0, "0")]),
    "nodata background": make_tiff_writer(
        make_gray_renderer(1, 255), extratags=[(42113, "s", 0, "255")]
    ),
    "planar": make_tiff_writer(
        lambda mask: np.stack([mask] * 3) * np.uint16(4095), photometric="rgb", planarconfig=2
    ),
    "mat": make_mat_writer(edge=make_gray_renderer(1), gt=make_gray_renderer(1)),
    "sparse mat": make_mat_writer(
        edge=lambda mask: sparse.csc_array(mask * 1.0), gt=lambda mask: make_cell_array([mask])
    ),
    "npy bool": np.save,
    "npy big-endian": lambda path, mask: np.save(path, np.asfortranarray(mask, ">f4")),
    "npy channels first": lambda path, mask: np.save(path, mask[None] * 255),
    "npy channels last": lambda path, mask: np.save(path, np.int8(mask[..., None])),
    "npy RGB": lambda path, mask: np.save(path, render_red(mask)),
    "COCO counts": make_coco_writer(
        lambda mask: {"size": SIZE, "counts": encode_run_lengths(mask)}
    ),
    "COCO string": make_coco_writer(compress_run_lengths),
    "COCO polygons": make_coco_writer(make_row_polygons),
    "YOLO": write_yolo,
    "CVAT mask": make_cvat_writer(make_cvat_mask_shapes),
    "CVAT polygons": make_cvat_writer(
        lambda mask: (
            '<polygon label="x" points="{},{};{},{};{},{};{},{}"/>'.format(*polygon)
            for polygon in make_row_polygons(mask)
        )
    ),
    "CVAT polylines": make_cvat_writer(
        lambda mask: (
            f'<polyline label="x" points="{start}.50,{y}.50;{stop - 1}.50,{y}.50"/>'
            for y, start, stop in find_row_runs(mask)
        )
    ),
    "LabelMe lines": make_labelme_writer(
        lambda mask: [
            {"label": "x", "shape_type": "linestrip", "points": [[start, y], [stop - 1, y]]}
            for y, start, stop in find_row_runs(mask)
        ]
    ),
    "LabelMe mask": make_labelme_writer(make_labelme_mask_shapes),
}
WRITERS_WITH_ENCODING = {
    "inverted": (make_image_writer(".png", make_gray_renderer(0, 255)), Encoding(invert=True)),
    "one class of three": (
        make_image_writer(
            ".png", lambda mask: np.uint8(np.where(mask, 2, assign_values_by_row(~mask, [1, 3])))
        ),
        Encoding(classes=2),
    ),
    "one color": (
        make_image_writer(".png", make_color_renderer((255, 0, 0), (0, 255, 0))),
        Encoding(classes="#FF0000"),
    ),
    "palette with a transparent index": (
        make_image_writer(
            ".png",
            lambda mask: np.uint8(np.where(mask, 7, assign_values_by_row(~mask, [0, 9, 255]))),
            VOC_PALETTE,
            transparency=255,
        ),
        Encoding(classes=7),
    ),
    "struct field": (
        make_mat_writer(groundTruth=lambda mask: {"Segmentation": mask + 1, "Boundaries": ~mask}),
        Encoding(field="Segmentation", classes=2),
    ),
}


@pytest.mark.parametrize("task", ["edge", "saliency"])
@pytest.mark.parametrize("label_format", [*WRITERS, *WRITERS_WITH_ENCODING])
def test_labels_round_trip(tmp_path, task, label_format):
    write, encoding = WRITERS_WITH_ENCODING.get(label_format) or (WRITERS[label_format], None)
    for seed in range(3):
        (directory := tmp_path / str(seed)).mkdir()
        expected = [make_label(task, [seed, index]) for index in range(len(NAMES))]
        for name, mask in zip(NAMES, expected, strict=True):
            write(directory / name, mask)
        actual = read_label_set(directory, task, encoding)
        assert np.array_equal([truth.labels[0] for truth in actual], expected)
        assert all(len(truth.labels) == 1 and truth.ignore is None for truth in actual)
