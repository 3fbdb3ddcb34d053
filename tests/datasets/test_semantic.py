"""The readers of SBD and Cityscapes."""

import json

import numpy as np
import pytest
from PIL import Image

from edgekit.datasets.benchmarks.cityscapes import Cityscapes
from edgekit.datasets.benchmarks.sbd import SBD
from edgekit.errors import EdgekitError
from edgekit.labels import extract_class_edges
from tests.miniatures import make_texture, save_image, write_miniature


def get_labeled_classes(dataset, labels):
    return {name for name, maps in zip(dataset.class_names, labels, strict=True) if maps.any()}


def test_sbd_has_instance_borders_and_ignores_image_border(tmp_path):
    write_miniature("sbd", tmp_path)
    dataset = SBD("edge", tmp_path)
    assert [source.name for source in dataset.sources("test")] == ["2008_000006", "2008_000007"]
    assert len(dataset.sources("train")) + len(dataset.sources("val")) == 5
    sample = dataset.sources("test")[0].read()
    assert sample.labels.shape == (20, 1, *sample.photo.shape[:2])
    assert get_labeled_classes(dataset, sample.labels) == {"person", "car"}
    assert sample.labels[14, 0, 14].sum() == 3
    assert np.count_nonzero(~sample.ignore) == 30 * 46


def test_sbd_names_missing_instance_file(tmp_path):
    write_miniature("sbd", tmp_path)
    next(tmp_path.rglob("inst/2008_000006.mat")).unlink()
    assert "2008_000006.mat" in SBD("edge", tmp_path).sources("test")[0].problem()


def test_cityscapes_void_ids_create_no_edges_and_are_not_ignored(tmp_path):
    write_miniature("cityscapes", tmp_path)
    dataset = Cityscapes("edge", tmp_path)
    assert [source.name[:10] for source in dataset.sources("test")] == ["ulm_000006", "ulm_000007"]
    sample = dataset.sources("test")[0].read()
    assert get_labeled_classes(dataset, sample.labels) == {"road", "car", "person"}
    assert sample.ignore is None
    assert not sample.labels[..., -6:, :].any()


def write_scene(root, class_ids, instance_ids):
    image = Image.fromarray(make_texture(0)).resize(class_ids.shape[::-1]).convert("RGB")
    save_image(root / "leftImg8bit/val/ulm/a_leftImg8bit.png", np.array(image), compress_level=0)
    save_image(root / "gtFine/val/ulm/a_gtFine_labelIds.png", class_ids)
    save_image(root / "gtFine/val/ulm/a_gtFine_instanceIds.png", instance_ids)


def test_full_size_cityscapes_is_read_at_half_size(tmp_path):
    class_ids = np.full((1024, 2048), 7, np.uint8)
    class_ids[301:500, 701:900] = 8
    write_scene(tmp_path, class_ids, class_ids.astype(np.uint16))
    sample = Cityscapes("edge", tmp_path).sources("test")[0].read()
    halved = np.array(Image.fromarray(class_ids).resize((1024, 512), Image.Resampling.NEAREST))
    assert sample.photo.shape == (512, 1024, 3)
    np.testing.assert_array_equal(sample.labels[:2, 0], extract_class_edges(halved, [7, 8]))


def test_interpolated_cityscapes_masks_are_rejected_or_redrawn(tmp_path):
    class_ids = np.repeat(np.uint8([[7] * 19 + [17] + [26] * 20]), 20, axis=0)
    write_scene(
        tmp_path, class_ids, np.repeat(np.uint16([[7] * 19 + [13003] + [26000] * 20]), 20, 0)
    )
    with pytest.raises(EdgekitError, match="interpolation"):
        Cityscapes("edge", tmp_path).sources("test")

    def make_object(label, left, right):
        return {"label": label, "polygon": [[left, 0], [right, 0], [right, 80], [left, 80]]}

    objects = [make_object("road", 0, 160), make_object("cargroup", 80, 160)]
    objects += [make_object("car", 120, 160), make_object("license plate", 20, 40)]
    document = {"imgHeight": 80, "imgWidth": 160, "objects": objects}
    (tmp_path / "gtFine/val/ulm/a_gtFine_polygons.json").write_text(json.dumps(document))
    dataset = Cityscapes("edge", tmp_path)
    labels = dataset.sources("test")[0].read().labels
    assert get_labeled_classes(dataset, labels) == {"road", "car"}
    assert labels[[0, 13], 0, 10].sum(axis=1).tolist() == [1, 2]

    objects += [make_object(" traffic\xa0sign", 0, 9), make_object("Road", 0, 9)]
    (tmp_path / "gtFine/val/ulm/a_gtFine_polygons.json").write_text(json.dumps(document))
    with pytest.raises(EdgekitError, match=r"label 'Road'.*Did you mean 'road'"):
        Cityscapes("edge", tmp_path).sources("test")[0].read()
