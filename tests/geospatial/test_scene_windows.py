import numpy as np
import pytest
import shapely
from rasterio import Affine

from edgekit.config.recipe import DataConfig
from edgekit.config.splits import SPLITS
from edgekit.datasets import scene_windows
from edgekit.datasets.directory import DirectoryDataset
from edgekit.datasets.recipe_data import RecipeData
from edgekit.errors import EdgekitError
from tests.geospatial.scenes import TRANSFORM, UTM, convert_to_map, write_geojson, write_scene
from tests.inference.toys import make_image
from tests.miniatures import make_texture, save_image

ROAD = shapely.box(0, 30, 200, 40).union(shapely.box(100, 0, 110, 140))
ROAD_MASK = shapely.contains_xy(ROAD, *(np.indices((140, 200))[::-1] + 0.5))


def list_sources(root, **options):
    dataset = DirectoryDataset("mask", root, detect_overlaps=False, **options)
    return {split: dataset.sources(split) for split in SPLITS}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(scene_windows, "MAX_WHOLE_SCENE_PIXELS", 10_000)
    monkeypatch.setattr(scene_windows, "DEFAULT_WINDOW_SIZE", 64)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("label_format", ["geojson", "tif", "png", "jpg"])
def test_large_scene_is_read_as_windows_with_data(tmp_path, label_format):
    image = make_image(140, 200) | 1
    image[64:, :70] = 0
    write_scene(tmp_path / "images/scene.tif", image, nodata=0)
    if label_format == "tif":
        write_scene(tmp_path / "labels/scene.tif", ROAD_MASK * np.uint8(255))
    elif label_format == "geojson":
        write_geojson(tmp_path / "labels/scene.geojson", [convert_to_map(ROAD)], crs=UTM)
    else:
        save_image(tmp_path / f"labels/scene.{label_format}", ROAD_MASK * np.uint8(255))
    splits = list_sources(tmp_path)
    assert all(splits.values())

    coverage, has_data = np.zeros((140, 200), int), image.any(axis=2)
    for source in (source for sources in splits.values() for source in sources):
        assert source.problem() is None
        sample, box = source.read(), source.image.box
        coverage[box] += 1
        np.testing.assert_array_equal(sample.photo[has_data[box]], image[box][has_data[box]])
        np.testing.assert_array_equal(sample.labels[0], (ROAD_MASK & has_data)[box])
    assert (coverage[has_data] == 1).all()
    assert not coverage[64:, :64].any()


def test_windows_of_one_scene_stay_in_one_split(tmp_path):
    for index, name in enumerate("abcd"):
        write_scene(tmp_path / f"images/{name}.tif", make_image(140, 200, index))
    write_geojson(tmp_path / "labels/roads.geojson", [convert_to_map(ROAD)], crs=UTM)
    splits = list_sources(tmp_path, window_size=64).values()
    scene_names = [name for sources in splits for name in {source.name[0] for source in sources}]
    assert sorted(scene_names) == list("abcd")


def test_split_is_not_drawn_if_test_list_exists(tmp_path):
    for index, name in enumerate("abc"):
        write_scene(tmp_path / f"images/{name}.tif", make_image(140, 200, index))
    write_geojson(tmp_path / "labels/roads.geojson", [convert_to_map(ROAD)], crs=UTM)
    (tmp_path / "test.txt").write_text("b.tif\n")
    with pytest.raises(EdgekitError, match="lists test images"):
        list_sources(tmp_path, window_size=64)


def test_label_on_another_grid_is_rejected(tmp_path):
    write_scene(tmp_path / "images/scene.tif", make_image(140, 200))
    transform = TRANSFORM @ Affine.translation(3, 0)
    write_scene(tmp_path / "labels/scene.tif", ROAD_MASK * np.uint8(255), transform=transform)
    with pytest.raises(EdgekitError, match=r"differs from .* transform"):
        list_sources(tmp_path, window_size=64)


def test_extra_bands_are_read_by_window(tmp_path):
    depth = make_image(140, 200, seed=1)[..., 0]
    write_scene(tmp_path / "images/scene.tif", make_image(140, 200))
    write_scene(tmp_path / "depth/scene.tif", depth)
    write_geojson(tmp_path / "labels/scene.geojson", [convert_to_map(ROAD)], crs=UTM)
    options = {"window_size": 64, "extra_bands": "depth/<name>.tif"}
    source = list_sources(tmp_path, **options)["train"][-1]
    np.testing.assert_array_equal(source.read().photo[..., 3], depth[source.image.box])

    write_scene(tmp_path / "depth/scene.tif", depth.repeat(2, axis=0))
    assert "differs from" in list_sources(tmp_path, **options)["train"][0].problem()


@pytest.mark.usefixtures("small_limits")
def test_mask_without_window_support_is_read_whole_or_named(tmp_path, monkeypatch):
    write_scene(tmp_path / "images/train/scene.tif", make_image(140, 200))
    write_geojson(tmp_path / "labels/train/scene.geojson", [convert_to_map(ROAD)], crs=UTM)
    save_image(tmp_path / "masks/train/scene.bmp", ROAD_MASK * np.uint8(255))
    (source,) = list_sources(tmp_path, mask="masks")["train"]
    np.testing.assert_array_equal(source.read().ignore, ~ROAD_MASK)
    with pytest.raises(EdgekitError, match=r"scene\.bmp.*remove `data.window_size`"):
        list_sources(tmp_path, mask="masks", window_size=64)
    monkeypatch.setattr(scene_windows, "MAX_PIXELS", 20_000)
    with pytest.raises(EdgekitError, match=r"scene\.bmp.*too large") as error:
        list_sources(tmp_path, mask="masks")
    assert "window_size" not in str(error.value)


def write_textured_scenes(root, count):
    for index in range(count):
        write_scene(root / f"images/{index}.tif", make_texture(index, 384)[:256, :384])
    write_geojson(root / "labels/roads.geojson", [convert_to_map(ROAD)], crs=UTM)


def open_data(root, window_size, fingerprint=None):
    config = DataConfig(name="folder", root=root, window_size=window_size, detect_overlaps=False)
    return RecipeData(config, "mask", fingerprint)


def compute_coverage(sources):
    """Return bool (scenes, H, W), True at the pixels of `sources`."""
    coverage = np.zeros((4, 256, 384), bool)
    for source in sources:
        coverage[int(source.name[0]), *getattr(source.image, "box", ())] = True
    return coverage


@pytest.mark.parametrize(
    ("scene_count", "training_size", "test_size"),
    [(1, 128, 64), (1, 64, 96), (1, 64, 128), (4, None, 128), (4, 128, None)],
)
def test_other_window_size_holds_out_no_training_pixel(
    tmp_path, scene_count, training_size, test_size
):
    write_textured_scenes(tmp_path, scene_count)
    data = open_data(tmp_path, training_size)
    fingerprint, is_trained = data.fingerprint, compute_coverage(data.sources("train"))
    (tmp_path / "split.json").unlink()
    for index in range(scene_count):  # A split that is drawn by name would now differ.
        (tmp_path / f"images/{index}.tif").rename(tmp_path / f"images/{index}b.tif")
    data = open_data(tmp_path, test_size, fingerprint)
    if scene_count == 1 and test_size > training_size:
        with pytest.raises(EdgekitError, match=r"window_size.*none can be scored"):
            data.select_report_sources()
    else:
        split, sources, _ = data.select_report_sources()
        assert split == "test"
        assert not (compute_coverage(sources) & is_trained).any()


def test_split_file_of_other_window_size_is_rejected(tmp_path):
    write_textured_scenes(tmp_path, 1)
    fingerprint = open_data(tmp_path, 64).fingerprint
    with pytest.raises(EdgekitError, match=r"data\.window_size"):
        open_data(tmp_path, 96).sources("test")
    (tmp_path / "split.json").unlink()
    with pytest.raises(EdgekitError, match="`init` was trained on 1 of the test images"):
        open_data(tmp_path, 128).check_training_overlap(fingerprint, "test", "`init`")
