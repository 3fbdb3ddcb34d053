"""Inference of the encoding, and the settings that resolve ambiguous data sets."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy import ndimage, sparse
from scipy.io import loadmat

from edgekit import EdgekitError
from edgekit.io.yolo import YoloLabel
from edgekit.labels import (
    AmbiguousEncodingError,
    Encoding,
    LabelReader,
    check_label_orientation,
    read_edges,
)
from tests.labels.label_sets import (
    BOTTOM_ROWS,
    DISKS,
    LINES,
    SIZE,
    WIDTH,
    assign_values_by_row,
    read_label_set,
    write_png_labels,
)
from tests.miniatures import make_cell_array, save_image, save_mat


@pytest.mark.parametrize(
    ("task", "labels", "settings"),
    [
        ("edge", [assign_values_by_row(LINES, [1, 2, 3, 4])], ["kind=classes", "kind=votes"]),
        ("edge", [LINES, LINES * 2], ["kind=classes", "kind=votes"]),
        ("edge", [LINES, np.where(BOTTOM_ROWS, 255, LINES)], ["ignore=255", "classes=255"]),
        ("edge", [LINES * 255, ~LINES * 255], ["invert=false", "invert=true"]),
        ("edge", [DISKS * 255], ["regions=outline", "regions=centre"]),
        ("skeleton", [assign_values_by_row(DISKS, [1, 2])], ["regions=outline", "regions=centre"]),
        ("saliency", [~DISKS * 255], ["invert=false", "invert=true"]),
        ("saliency", [np.where(BOTTOM_ROWS, 3, 2 - DISKS)], ["classes=1", "classes=2"]),
        ("saliency", [np.where(BOTTOM_ROWS, 128, DISKS * 255)], ["ignore=128", "kind=classes"]),
    ],
)
def test_ambiguous_labels_raise_with_distinct_settings(tmp_path, task, labels, settings):
    write_png_labels(tmp_path, *labels)
    with pytest.raises(AmbiguousEncodingError, match=r"[ab]\.png") as error:
        read_label_set(tmp_path, task)
    assert all(f"\n  {setting} " in str(error.value) for setting in settings)
    first, second = (
        read_label_set(tmp_path, task, Encoding.parse([text]))[-1] for text in settings
    )
    assert not np.array_equal(first.labels, second.labels)


def test_polarity_is_inferred_per_data_set_and_uniform_labels_are_empty(tmp_path):
    dense_lines = np.broadcast_to(np.arange(WIDTH) % 5 < 2, SIZE)
    write_png_labels(tmp_path, ~LINES * 255, ~dense_lines * 255, np.full(SIZE, 255))
    actual = [truth.labels[0] for truth in read_label_set(tmp_path, "edge")]
    assert np.array_equal(actual, [LINES, dense_lines, np.zeros(SIZE)])


def test_annotator_count_is_inferred_per_data_set(tmp_path):
    write_png_labels(tmp_path, assign_values_by_row(LINES, [85, 170, 255]), LINES * 255)
    assert np.array_equal(read_label_set(tmp_path, "edge")[1].labels, [LINES] * 3)


@pytest.mark.parametrize("source", ["setting", "nodata tag", "NaN"])
def test_ignored_pixels_are_in_ignore_mask(tmp_path, source):
    values = np.where(BOTTOM_ROWS, 255, assign_values_by_row(LINES, [1, 7]))
    if source == "NaN":
        np.save(tmp_path / "a.npy", np.where(BOTTOM_ROWS, np.nan, values))
    else:
        tags = [(42113, "s", 0, "255")] if source == "nodata tag" else []
        tifffile.imwrite(tmp_path / "a.tif", np.uint8(values), extratags=tags)
    encoding = Encoding(ignore=255 if source == "setting" else ())
    ((labels, ignore),) = read_label_set(tmp_path, "edge", encoding)
    assert np.array_equal(labels, [LINES & ~BOTTOM_ROWS])
    assert np.array_equal(ignore, BOTTOM_ROWS)


def test_outline_inside_ignored_band_is_recovered(tmp_path):
    rectangle = np.zeros(SIZE, bool)
    rectangle[15:45, 20:60] = True
    band = ndimage.maximum_filter(rectangle, 5) & ~ndimage.minimum_filter(rectangle, 5)
    write_png_labels(tmp_path, np.where(band, 255, rectangle))
    ((labels, ignore),) = read_label_set(tmp_path, "edge", Encoding(ignore=255, regions="outline"))
    expected = rectangle & ~ndimage.binary_erosion(rectangle)
    assert ignore is None
    assert not (labels[0] & ~expected).any()
    assert labels.sum() >= 0.9 * expected.sum()


@pytest.mark.parametrize("file_format", ["mat", "npy", "tif"])
@pytest.mark.parametrize("class_count", [2, 4, 20])
def test_class_layers_require_setting(tmp_path, file_format, class_count):
    layers = np.zeros((class_count, *SIZE), np.uint8)
    layers[0, 10, 5:50] = layers[-1, 5:50, 40] = 1
    if file_format == "mat":
        save_mat(
            tmp_path / "a.mat", edge=make_cell_array(list(map(sparse.csc_array, layers * 1.0)))
        )
    elif file_format == "npy":
        np.save(tmp_path / "a.npy", layers)
    else:
        tifffile.imwrite(tmp_path / "a.tif", layers, photometric="minisblack", planarconfig=2)
    with pytest.raises(
        AmbiguousEncodingError, match=f"has {class_count} maps(?s:.*)layers=classes"
    ):
        read_label_set(tmp_path, "edge")
    for encoding, expected in [
        (Encoding(layers="classes"), layers.any(axis=0, keepdims=True)),
        (Encoding(layers="classes", classes=1), layers[:1]),
        (Encoding(layers="annotators"), layers),
    ]:
        assert np.array_equal(read_label_set(tmp_path, "edge", encoding)[0].labels, expected)


def test_sbd_cells_are_read_as_classes(shared_data):
    path = shared_data / "sbd-sample/datadir/cls/2008_000051.mat"
    with pytest.raises(AmbiguousEncodingError, match="has 20 maps"):
        read_edges([path], encoding=Encoding(field="Boundaries"))
    expected = loadmat(path, spmatrix=False)["GTcls"]["Boundaries"][0, 0][14, 0].toarray()
    encoding = Encoding(field="Boundaries", layers="classes", classes=15)
    assert np.array_equal(read_edges([path], encoding=encoding), [expected])


def save_with_orientation(path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("orientation", "width", "label_orientation", "is_ambiguous"),
    [
        (1, 84, 1, False),
        (2, 84, 1, True),
        (3, 84, 1, True),
        (3, 84, 3, False),  # The label has the same tag.
        (6, 84, 1, False),  # The label's size decides.
        (6, 60, 1, True),
    ],
)
def test_ambiguous_exif_orientation_requires_setting(
    tmp_path, orientation, width, label_orientation, is_ambiguous
):
    pixels = np.uint8(LINES[:, :width] * 255)
    image = save_with_orientation(tmp_path / "a.jpg", pixels, orientation)
    pairs = [(image, [save_with_orientation(tmp_path / "a.png", pixels, label_orientation)])]
    message = ""
    try:
        check_label_orientation(pairs, Encoding(orientation="displayed"))
        check_label_orientation(pairs, Encoding())
    except EdgekitError as error:
        message = str(error)
    expected_phrases = "EXIF", "a.jpg", "encoding.orientation=displayed", "orientation=stored"
    assert [phrase in message for phrase in expected_phrases] == [is_ambiguous] * 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_stored_orientation_transforms_labels_like_image(tmp_path, orientation):
    rectangle = np.zeros(SIZE, bool)
    rectangle[6:30, 21:42] = True
    image = save_with_orientation(tmp_path / "image.png", np.uint8(rectangle), orientation)
    with Image.open(image) as stored:
        expected = np.array(ImageOps.exif_transpose(stored), bool)
    save_image(tmp_path / "a.png", rectangle)
    (tmp_path / "a.txt").write_text("0 .25 .1 .5 .1 .5 .5 .25 .5")
    for label in tmp_path / "a.png", YoloLabel(tmp_path / "a.txt", image), image:
        reader = LabelReader("saliency", Encoding(orientation="stored")).surveyed([label])
        labels, ignore = reader.read([label], mask=tmp_path / "a.png", image=image)
        assert np.array_equal(labels, [expected])
        assert np.array_equal(ignore, ~expected)
    with pytest.raises(EdgekitError, match="needs the EXIF tags"):
        reader.read([label])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("255", "KEY=VALUE"),
        ("ignor=1", "'ignore'"),
        ("kind=vote", "'votes'"),
        ("classes=1,ignore=1", "both"),
        ("threshold=255", "got 255"),
    ],
)
def test_invalid_setting_raises_with_cause(setting, message):
    with pytest.raises(EdgekitError, match=message):
        Encoding.parse([setting])
