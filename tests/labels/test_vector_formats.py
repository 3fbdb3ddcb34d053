"""The details of LabelMe, COCO, YOLO and CVAT, and the errors for unsupported formats."""

import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from skimage.draw import ellipse

from edgekit import EdgekitError
from edgekit.images.patterns import find_matches
from edgekit.io.shapes import fill_polygons
from edgekit.labels import SUFFIXES, Encoding, find_labels, read_edges
from edgekit.labels.pairing import assign_labels
from tests.labels.label_sets import (
    BOTTOM_ROWS,
    HEIGHT,
    LINES,
    SIZE,
    WIDTH,
    append_coco_image,
    encode_run_lengths,
    read_label_set,
    write_labelme,
    write_png_labels,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # in pycocotools


def make_rectangle(rows, columns):
    mask = np.zeros(SIZE, bool)
    mask[slice(*rows), slice(*columns)] = True
    return mask


def write_cvat(directory, shapes):
    image = f'<image name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    (directory / "annotations.xml").write_text(f"<annotations>{image}</annotations>")


def test_labelme_shapes_are_selected_by_class_name(tmp_path):
    corners = {
        "cat": [[9, 9], [2, 2]],
        "dog": [[20, 20], [29, 29]],
        "__ignore__": [[0, 56], [83, 59]],
    }
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": points}
        for label, points in corners.items()
    ]
    write_labelme(tmp_path / "a.json", shapes)
    ((labels, ignore),) = read_label_set(tmp_path, "saliency", Encoding(classes="cat"))
    assert np.array_equal(labels, [make_rectangle((2, 10), (2, 10))])
    assert np.array_equal(ignore, BOTTOM_ROWS)
    with pytest.raises(EdgekitError, match=r"No label has the class cta.*cat and dog"):
        read_label_set(tmp_path, "saliency", Encoding(classes="cta"))


@pytest.mark.parametrize(
    ("image_path", "expected_count"), [("a.png", 0), ("../images/a.png", LINES.sum())]
)
def test_png_next_to_labelme_json_is_label_unless_source_image(
    tmp_path, image_path, expected_count
):
    write_png_labels(tmp_path, LINES)
    write_labelme(tmp_path / "a.json", [], imagePath=image_path)
    assert read_label_set(tmp_path, "edge")[0].labels.sum() == expected_count


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "no `segmentation`"),
        ({"size": SIZE, "counts": [5, 5]}, "do not fit"),
        ({"size": SIZE, "counts": "0oooo7"}, "do not fit"),
        ({"size": SIZE, "counts": "o" * 1000 + "0"}, "do not fit"),
        ({"size": SIZE, "counts": "05"}, "do not fit"),
        ({"size": [9, 9], "counts": [81]}, "do not fit"),
        ([[0, 0, 1e30, 0, 5, 5]], "not valid COCO JSON"),
    ],
)
def test_invalid_coco_segmentation_raises(tmp_path, segmentation, message):
    append_coco_image(tmp_path, "a", [{"segmentation": segmentation}])
    with pytest.raises(EdgekitError, match=message):
        read_label_set(tmp_path, "saliency")


@pytest.mark.parametrize("is_compressed", [False, True])
def test_coco_zero_length_runs_match_pycocotools(tmp_path, is_compressed):
    run_lengths = {"size": SIZE, "counts": [700, 20, 0, 10, 30, 0, 5, 25, HEIGHT * WIDTH - 790]}
    compressed = coco_mask.frPyObjects(run_lengths, *SIZE)
    if is_compressed:
        run_lengths["counts"] = compressed["counts"].decode()
    append_coco_image(tmp_path, "a", [{"segmentation": run_lengths}])
    assert np.array_equal(
        read_label_set(tmp_path, "saliency")[0].labels[0], coco_mask.decode(compressed)
    )


def test_coco_crowd_is_ignored_except_under_objects(tmp_path):
    crowd, person = make_rectangle((10, 20), (30, 50)), make_rectangle((5, 50), (10, 35))
    annotations = [
        {"segmentation": {"size": SIZE, "counts": encode_run_lengths(mask)}, **fields}
        for mask, fields in ((person, {"iscrowd": 0}), (crowd, {"iscrowd": 1, "category_id": 2}))
    ]
    append_coco_image(tmp_path, "a", annotations)
    ((labels, ignore),) = read_label_set(tmp_path, "saliency")
    assert np.array_equal(labels, [person])
    assert np.array_equal(ignore, crowd & ~person)
    ((outline, ignore),) = read_label_set(tmp_path, "edge", Encoding(regions="outline"))
    assert np.array_equal(ignore, crowd & ~person)
    assert outline[0, 6:49, 34].all()
    assert not (outline & ~person).any()
    assert read_label_set(tmp_path, "saliency", Encoding(classes=1))[0].ignore is None


@pytest.mark.parametrize("label_format", ["COCO", "YOLO"])
@pytest.mark.parametrize("method", [cv2.CHAIN_APPROX_SIMPLE, cv2.CHAIN_APPROX_NONE])
def test_traced_contours_restore_lines_one_pixel_wide(tmp_path, label_format, method):
    mask = np.uint8(make_rectangle((50, 53), (10, 30)))
    cv2.polylines(mask, [np.array([(3, 5), (25, 30), (50, 8), (80, 40)])], False, 1)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, method)
    if label_format == "COCO":
        annotations = [{"segmentation": [contour.ravel().tolist()]} for contour in contours]
        append_coco_image(tmp_path, "a", annotations)
    else:
        rows = ((contour / (WIDTH, HEIGHT)).round(6).ravel() for contour in contours)
        (tmp_path / "a.txt").write_text("\n".join(" ".join(map(str, [0, *row])) for row in rows))
    assert np.array_equal(read_label_set(tmp_path, "edge")[0].labels, [mask])


def test_polygon_thinner_than_pixel_stays_connected():
    sliver = np.array([(5.1, 10.1), (70.3, 20.1), (70.3, 20.3), (5.1, 10.3)])
    mask = fill_polygons([sliver], SIZE)
    assert mask[:, 5:70].any(axis=0).all()
    assert cv2.connectedComponents(mask.astype(np.uint8, order="C"))[0] == 2


@pytest.mark.parametrize("seed", range(5))
def test_ordinary_polygon_matches_pycocotools(seed):
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    radii = np.random.default_rng(seed).uniform(18, 34, 9)  # Some vertices are outside the image.
    polygon = np.column_stack([42 + radii * np.cos(angles), 30 + radii * np.sin(angles)])
    expected = coco_mask.decode(coco_mask.frPyObjects([polygon.ravel().tolist()], *SIZE))[..., 0]
    assert np.array_equal(fill_polygons([polygon], SIZE), expected)


def test_yolo_selects_classes_and_skips_other_text_files(tmp_path):
    (tmp_path / "a.txt").write_text("0 0 0 .25 0 .25 .5 0 .5\r\n\r\n1 .5 .5 1 .5 1 1 .5 1\r\n")
    (tmp_path / "b.txt").touch()
    (tmp_path / "classes.txt").write_text("road\nriver\n")
    assert list(find_labels(tmp_path)) == ["a", "b"]
    first, second = read_label_set(tmp_path, "saliency", Encoding(classes=0))
    assert np.array_equal(first.labels, [make_rectangle((0, 30), (0, 21))])
    assert np.array_equal(second.labels, np.zeros((1, *SIZE)))
    with pytest.raises(EdgekitError, match="YOLO label without an image"):
        read_edges([tmp_path / "a.txt"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 .5 .5 .2 .2", "has a bounding box of class 0"),
        ("0 10 10 40 10 40 30", "fractions from 0 to 1, but found 10"),
        ("0 .1 .1 .5 .1 .5 nan", "but found nan"),
        ("0 .1 .1 .5 .1 .5 .5 .93", "confidence"),
        ("crack .1 .1 .5 .1 .5 .5", "expected a YOLO polygon"),
    ],
)
def test_invalid_yolo_row_raises_with_line_number(tmp_path, row, message):
    (tmp_path / "a.txt").write_text(f"\n{row}\n")
    (tmp_path / "b.txt").touch()
    with pytest.raises(EdgekitError, match=rf"a\.txt, line 2.*{message}"):
        read_label_set(tmp_path, "saliency")


def test_cvat_boxes_are_read_only_for_listed_classes(tmp_path):
    write_cvat(
        tmp_path,
        '<polyline label="lane" points="0,60;83,60"/><tag label="night"/>'
        '<polygon label="road" z_order="1" points="0,56;84,56;84,60;0,60"/>'
        '<box label="sign" xtl="10" ytl="20" xbr="30" ybr="26" rotation="90"/>',
    )
    with pytest.raises(EdgekitError, match=r"bounding box of class sign.*data\.encoding\.classes"):
        read_label_set(tmp_path, "edge")
    ((lane, _),) = read_label_set(tmp_path, "edge", Encoding(classes="lane"))
    assert np.array_equal(lane, [make_rectangle((59, 60), (0, 84))])
    ((sign, _),) = read_label_set(tmp_path, "saliency", Encoding(classes="sign"))
    assert np.array_equal(sign, [make_rectangle((13, 33), (17, 23))])


def test_cvat_ellipse_rotates_clockwise(tmp_path):
    write_cvat(tmp_path, '<ellipse label="x" cx="40.5" cy="30.5" rx="25" ry="10" rotation="30"/>')
    expected = np.zeros(SIZE, bool)
    expected[ellipse(30, 40, 10, 25, rotation=np.radians(-30))] = True
    actual = read_label_set(tmp_path, "saliency")[0].labels[0]
    assert (actual & expected).sum() / (actual | expected).sum() > 0.97


def test_cvat_subsets_separate_images_of_same_name(tmp_path):
    images = (
        f'<image name="a.jpg" subset="{name}" width="4" height="4"/>' for name in ("Test", "Train")
    )
    (tmp_path / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    labels = assign_labels(find_matches(tmp_path, ".", SUFFIXES), [("train", "a"), ("test", "a")])
    subsets = {split: [file.subset for file in files] for (split, _), files in labels.items()}
    assert subsets == {"train": ["Train"], "test": ["Test"]}


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ('<polygon label="x"/>', "no attribute 'points'"),
        ('<polygon label="x" points="1,2;3"/>', "invalid shape"),
        ('<polyline label="x" points="1,2;1e30,4"/>', "coordinate"),
        ('<mask label="x" rle="1, 2" left="0" top="0" width="5" height="5"/>', "run lengths"),
        ('<cuboid label="x"/>', "<cuboid> of class x, which is not supported"),
    ],
)
def test_invalid_cvat_shape_raises_with_image(tmp_path, shape, message):
    write_cvat(tmp_path, shape)
    with pytest.raises(EdgekitError, match=rf"entry for a\.jpg.*{message}"):
        read_label_set(tmp_path, "saliency")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("via.json", json.dumps({"a.png": {"regions": []}}), r"\(VIA\) JSON.*not read.*COCO"),
        ("lanes.json", '{"lanes": []}\n{"lanes": []}\n', "JSON Lines.*not read.*COCO"),
        ("a.json", '{"type": "FeatureCollection"}', "GeoJSON.*not read"),
        ("a.xml", "<annotation><object/></annotation>", "PASCAL VOC XML.*not read"),
        ("other.json", "[1, 2]", "not in a label format that is read"),
        ("video.xml", "<annotations><track/></annotations>", "CVAT for video"),
        ("size.xml", '<annotations><image name="a"/></annotations>', "`height`"),
        ("short.xml", "<annotations><image", "cut off or corrupt"),
        ("short.json", '{"images": [', "cut off or corrupt"),
        ("entity.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotations>&e;</annotations>', "entities"),
        ("a.nii.gz", "volume", r"\(\.nii\.gz\) are not supported"),
    ],
)
def test_unsupported_label_file_raises_with_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(EdgekitError, match=f"{name}.*{message}"):
        read_edges(next(iter(find_labels(tmp_path, ["a", "b"]).values())))


def test_unrelated_files_next_to_labels_are_skipped(tmp_path):
    write_png_labels(tmp_path, LINES)
    (tmp_path / "via.json").write_text(json.dumps({"a.png": {"regions": []}}))
    (tmp_path / "a.png.aux.xml").write_text("<PAMDataset/>")
    (tmp_path / "a.txt").write_text("a caption")
    assert find_labels(tmp_path, ["a", "b"]) == {"a": (tmp_path / "a.png",)}
