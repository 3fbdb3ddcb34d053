"""Labels with a map for each class, and the semantic edges that are derived from masks."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage.morphology import thin

from edgekit.errors import EdgekitError
from edgekit.io.class_directories import read_class_list
from edgekit.io.shapes import group_ids_by_class
from edgekit.labels import Encoding, LabelReader, extract_class_edges


def compute_reference_border(mask, ignore, radius):
    """The benchmarks' definition: the distances to both sides of a border add up to `radius`."""
    if not mask.any() or (mask | ignore).all():
        return np.zeros_like(mask)
    distances = ndimage.distance_transform_edt(mask | ignore) + ndimage.distance_transform_edt(
        ~mask
    )
    return (distances > 0) & (distances <= radius)


@pytest.mark.parametrize("is_thin", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_class_edges_equal_distance_transform_definition(seed, is_thin):
    rng = np.random.default_rng(seed)
    cell_size, shape = rng.integers(1, 6), rng.integers(1, 30, 2)
    object_ids = np.kron(rng.integers(0, 9, (30, 30)), np.ones((cell_size, cell_size), int))
    object_ids = object_ids[: shape[0], : shape[1]]
    class_ids, ignore = object_ids // 2, object_ids == 8
    instance_ids = np.where(class_ids >= 2, object_ids, 0)

    actual = extract_class_edges(class_ids, [1, 2, 3, 7], instance_ids, ignore, thin=is_thin)

    for edges, value in zip(actual, [1, 2, 3, 7], strict=True):
        masks = [class_ids == value]
        masks += [instance_ids == index for index in range(4, 8) if index // 2 == value]
        borders = [compute_reference_border(mask, ignore, 1 if is_thin else 2) for mask in masks]
        expected = np.any(borders, axis=0)
        np.testing.assert_array_equal(edges, thin(expected) if is_thin else expected)


def test_class_edges_reject_arrays_of_different_shapes():
    with pytest.raises(EdgekitError, match="one shape"):
        extract_class_edges(np.zeros((4, 4), int), [1], np.zeros((4, 5), int))


@pytest.fixture
def class_ids():
    values = np.zeros((40, 60), np.uint8)
    values[8:30, 5:25], values[8:30, 25:45], values[33:38, 10:50] = 1, 2, 5
    return values


def read_classes(path, task, **settings):
    return LabelReader(task, Encoding.from_dict(settings)).surveyed([path]).read([path])


def save_mask(directory, values):
    Image.fromarray(values).save(directory / "a.png")
    return directory / "a.png"


def test_masks_follow_order_of_class_names_and_merge_equal_names(tmp_path, class_ids):
    names = {2: "river", 1: "road", 5: "road", 9: "rail"}
    labels = read_classes(save_mask(tmp_path, class_ids), "mask", class_names=names).labels
    expected = [class_ids == 2, np.isin(class_ids, [1, 5]), class_ids == 9]
    np.testing.assert_array_equal(labels, np.array(expected)[:, None])


def test_one_class_name_gives_single_class_shape(tmp_path, class_ids):
    labels = read_classes(save_mask(tmp_path, class_ids), "mask", class_names={2: "river"}).labels
    np.testing.assert_array_equal(labels, (class_ids == 2)[None])


def test_shared_border_is_edge_of_both_classes(tmp_path, class_ids):
    path, names = save_mask(tmp_path, class_ids), {1: "road", 2: "river"}
    labels = read_classes(path, "edge", class_names=names, regions="outline").labels
    assert labels[:, 0, 12:26, 24:26].sum(axis=2).tolist() == [[1] * 14] * 2
    assert not labels[:, :, 32:].any()


def test_skeletons_lie_inside_class_masks(tmp_path, class_ids):
    path, names = save_mask(tmp_path, class_ids), {1: "road", 5: "rail"}
    labels = read_classes(path, "skeleton", class_names=names, regions="centre").labels
    assert [set(class_ids[lines[0]]) for lines in labels] == [{1}, {5}]


def test_ignored_area_is_no_edge(tmp_path, class_ids):
    class_ids[:20, :] = 255
    path, names = save_mask(tmp_path, class_ids), {1: "road", 2: "river"}
    labels, ignore = read_classes(path, "edge", class_names=names, regions="outline", ignore=255)
    assert ignore[:12].all()
    assert not labels[0, 0, :28, 7:23].any()


def test_instance_divisor_separates_objects_of_one_class(tmp_path, class_ids):
    panoptic_ids = np.array([0, 26000, 26001, 0, 0, 7], np.uint16)[class_ids]
    settings = {"class_names": {26: "car", 7: "road"}, "instance_divisor": 1000}
    path = save_mask(tmp_path, panoptic_ids)
    labels = read_classes(path, "edge", regions="outline", **settings).labels
    np.testing.assert_array_equal(
        labels[:, 0],
        extract_class_edges(np.array([0, 26, 26, 0, 0, 7])[class_ids], [26, 7], class_ids),
    )
    assert labels[0, 0, 18, 24:26].any()


def test_class_layers_may_overlap(tmp_path, class_ids):
    maps = np.array([class_ids > 0, class_ids == 2])
    np.save(tmp_path / "a.npy", maps)
    names = {1: "paved", 2: "road"}
    labels = read_classes(tmp_path / "a.npy", "mask", class_names=names, layers="classes").labels
    np.testing.assert_array_equal(labels[:, 0], maps)


def test_annotation_names_select_classes_with_instance_borders(tmp_path):
    shapes = [
        {
            "label": label,
            "shape_type": "polygon",
            "points": [[x, 5], [x + 20, 5], [x + 20, 35], [x, 35]],
        }
        for label, x in [("car", 5), ("car", 25), ("bus", 55)]
    ]
    document = {"shapes": shapes, "imagePath": "a.jpg", "imageHeight": 40, "imageWidth": 80}
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    labels = read_classes(path, "edge", class_names=["bus", "car"], regions="outline").labels
    assert labels[:, 0, 20].sum(axis=1).tolist() == [2, 3]


def test_class_names_survive_command_line_and_json():
    encoding = Encoding.parse(["class_names=2:main road,#FF0000:river,ignore=255"])
    assert encoding.values_by_class == {"main road": (2,), "river": ("#ff0000",)}
    assert Encoding.from_dict(json.loads(json.dumps(encoding.to_dict()))) == encoding


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_names": {1: "a"}, "classes": [2]}, "cannot be combined"),
        ({"class_names": {1: "a"}, "invert": True}, "cannot be combined"),
        ({"class_names": {1: "a", "1": "b"}}, "repeatedly"),
        ({"class_names": {1: " "}}, "printable"),
        ({"class_names": {1: "a"}, "ignore": 1}, "both"),
        ({"instance_divisor": 1}, "2 or more"),
    ],
)
def test_invalid_class_settings_are_rejected(settings, message):
    with pytest.raises(EdgekitError, match=message):
        Encoding.from_dict(settings)


@pytest.mark.parametrize("spelling", ["el ri\u0301o", "el\xa0río", " el río "])
def test_invisible_differences_in_class_names_are_ignored(tmp_path, spelling):
    encoding = Encoding(class_names={spelling: spelling, 2: "el río"})
    assert encoding.values_by_class == {"el río": ("el río", 2)}
    assert group_ids_by_class([[spelling], ["el río"]]) == {"el río": (1, 2)}
    (tmp_path / "class_001").mkdir()
    path = tmp_path / "classes.json"
    path.write_text(json.dumps({"classes": [{"name": spelling, "values": [2.0]}]}))
    assert read_class_list(tmp_path) == {"el río": ["2"]}
    path.write_text(json.dumps({"classes": [{"name": spelling, "values": [None]}]}))
    with pytest.raises(EdgekitError, match="None is neither text nor an integer"):
        read_class_list(tmp_path)
