"""Reading of one image's labels: raster modes, votes, MATLAB files, pairing and thinning."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, sparse
from scipy.io import loadmat, savemat

from edgekit import EdgekitError
from edgekit.datasets.shapes import Shapes
from edgekit.labels import (
    Encoding,
    LabelReader,
    find_labels,
    line_width,
    read_edges,
    read_mask,
    read_skeleton,
    thin_if_thick,
)
from tests.miniatures import make_cell_array, save_boundaries, save_image, save_mat

ANNOTATORS = Shapes("edge", annotators=5).sources("train")[0].read().labels[:, :80]
LINES = ANNOTATORS[0]
UINT8_LINES = LINES.astype(np.uint8)


def render_lines(foreground, background):
    return Image.fromarray(np.where(LINES[..., None], foreground, background).astype(np.uint8))


LABEL_IMAGES = {
    "0-1.png": Image.fromarray(UINT8_LINES),
    "0-255.bmp": Image.fromarray(UINT8_LINES * 255),
    "1-bit.png": Image.fromarray(LINES),
    "near-255.png": Image.fromarray((UINT8_LINES * (240 + np.arange(96) % 16)).astype(np.uint8)),
    "16-bit.png": Image.fromarray(UINT8_LINES * np.uint16(65535)),
    "16-bit-0-1.png": Image.fromarray(UINT8_LINES.astype(np.uint16)),
    "float.tif": Image.fromarray(UINT8_LINES.astype(np.float32)),
    "lossy.jpg": Image.fromarray(UINT8_LINES * 255),
    "rgb.png": render_lines((255, 255, 255), (0, 0, 0)),
    "rgb-0-1.png": render_lines((1, 1, 1), (0, 0, 0)),
    "blue.png": render_lines((0, 0, 255), (0, 0, 0)),
    "viridis.png": render_lines((253, 231, 37, 255), (68, 1, 84, 255)),
    "palette.png": render_lines((128, 0, 0), (0, 0, 0)).quantize(2),
    "white-on-transparent.png": render_lines((255, 255, 255, 255), (255, 255, 255, 0)),
    "black-on-transparent.png": render_lines((0, 0, 0, 255), (0, 0, 0, 0)),
}


@pytest.mark.parametrize("read", [read_edges, read_skeleton, read_mask])
@pytest.mark.parametrize("name", LABEL_IMAGES)
def test_all_raster_modes_give_same_label(tmp_path, read, name):
    LABEL_IMAGES[name].save(tmp_path / name, quality=90)
    labels = read([tmp_path / name])
    assert labels.dtype == bool
    assert np.array_equal(labels, LINES[None])


@pytest.mark.parametrize("read", [read_edges, read_skeleton])
@pytest.mark.parametrize("color", [(0, 0, 0), (255, 0, 0)])
def test_dark_lines_on_white_are_inverted(tmp_path, read, color):
    render_lines(color, (255, 255, 255)).save(tmp_path / "a.png")
    assert np.array_equal(read([tmp_path / "a.png"]), LINES[None])


@pytest.mark.parametrize("annotator_count", range(2, 17))
@pytest.mark.parametrize("rounding", [np.floor, np.round, "counts"])
def test_votes_become_nested_annotators(tmp_path, annotator_count, rounding):
    votes = np.zeros((20, 20), np.uint8)
    votes[3, : annotator_count + 1] = np.arange(annotator_count + 1)
    gray = (
        votes if rounding == "counts" else rounding(votes / annotator_count * 255).astype(np.uint8)
    )
    save_image(tmp_path / "a.png", gray)
    labels = read_edges(
        [tmp_path / "a.png"], encoding=Encoding("votes" if rounding == "counts" else None)
    )
    assert len(labels) == annotator_count
    assert np.array_equal(labels.sum(axis=0), votes)
    assert (labels[1:] <= labels[:-1]).all()


def test_antialiased_lines_are_thresholded_at_half_unless_kind_is_votes(tmp_path):
    blurred = ndimage.gaussian_filter(UINT8_LINES * 255.0, 0.4).astype(np.uint8)
    save_image(tmp_path / "a.png", blurred)
    assert np.array_equal(read_edges([tmp_path / "a.png"]), LINES[None])
    votes = LabelReader("edge", Encoding("votes", invert=False)).read([tmp_path / "a.png"]).labels
    assert np.abs(votes.mean(axis=0) - blurred / 255).max() <= 1 / 32


def test_skeleton_with_width_values_keeps_all_pixels(tmp_path):
    save_image(tmp_path / "a.png", (UINT8_LINES * (2 + 2 * np.arange(96))).astype(np.uint8))
    assert np.array_equal(read_skeleton([tmp_path / "a.png"]), LINES[None])


def test_mask_threshold_is_128_as_in_benchmarks(tmp_path):
    save_image(tmp_path / "a.png", np.array([[0, 60, 128, 129, 255]], np.uint8))
    assert read_mask([tmp_path / "a.png"], encoding=Encoding("binary")).tolist() == [
        [[False, False, False, True, True]]
    ]


def test_photograph_as_label_raises(tmp_path):
    image = Shapes("edge").sources("train")[0].read().photo
    for pixels in image, image[..., 0]:
        save_image(tmp_path / "a.jpg", pixels)
        with pytest.raises(EdgekitError, match=r"a\.jpg looks like a photo"):
            read_edges([tmp_path / "a.jpg"])


def test_annotators_are_not_merged(tmp_path):
    save_boundaries(tmp_path / "a.mat", ANNOTATORS)
    save_mat(tmp_path / "b.mat", groundTruth=make_cell_array(ANNOTATORS.astype(float)))
    for number, lines in enumerate(ANNOTATORS, 1):
        save_image(tmp_path / f"c.{number}.png", lines)
    files_by_name = find_labels(tmp_path)
    assert list(files_by_name) == ["a", "b", "c"]
    assert all(np.array_equal(read_edges(paths), ANNOTATORS) for paths in files_by_name.values())


def test_task_selects_mat_variable(tmp_path):
    save_mat(tmp_path / "a.mat", edge=UINT8_LINES, symmetry=sparse.csc_array(ANNOTATORS[1] * 1.0))
    assert np.array_equal(read_edges([tmp_path / "a.mat"])[0], LINES)
    assert np.array_equal(read_skeleton([tmp_path / "a.mat"])[0], ANNOTATORS[1])
    with pytest.raises(EdgekitError, match="holds edge, symmetry"):
        read_mask([tmp_path / "a.mat"])


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}])
def test_mat_versions_4_to_7_are_read(tmp_path, options):
    savemat(tmp_path / "a.mat", {"other": UINT8_LINES.T, "edge": UINT8_LINES}, **options)
    assert np.array_equal(read_edges([tmp_path / "a.mat"]), LINES[None])


def test_mat_file_with_unterminated_zlib_stream_is_read(tmp_path):
    savemat(tmp_path / "a.mat", {"edge": UINT8_LINES})
    content, compressor = (tmp_path / "a.mat").read_bytes(), zlib.compressobj()
    stream = compressor.compress(content[128:]) + compressor.flush(zlib.Z_SYNC_FLUSH)
    (tmp_path / "a.mat").write_bytes(content[:128] + struct.pack("=II", 15, len(stream)) + stream)
    assert np.array_equal(read_edges([tmp_path / "a.mat"]), LINES[None])


def test_invalid_mat_files_raise_with_name(tmp_path):
    save_boundaries(tmp_path / "truncated.mat", ANNOTATORS)
    (tmp_path / "truncated.mat").write_bytes((tmp_path / "truncated.mat").read_bytes()[:400])
    save_mat(tmp_path / "text.mat", groundTruth="none")
    save_mat(tmp_path / "regions.mat", groundTruth=make_cell_array([{"Segmentation": UINT8_LINES}]))
    save_boundaries(tmp_path / "sizes.mat", [LINES, LINES.T])
    for path in tmp_path.iterdir():
        with pytest.raises(EdgekitError, match=path.name):
            read_edges([path])


def test_sparse_mat_with_out_of_range_index_raises(tmp_path):
    matrix = sparse.csc_array(([1.0], ([77], [3])), shape=(80, 96))
    savemat(tmp_path / "a.mat", {"edge": matrix})
    content = (tmp_path / "a.mat").read_bytes()
    assert content.count(struct.pack("=i", 77)) == 1
    (tmp_path / "a.mat").write_bytes(
        content.replace(struct.pack("=i", 77), struct.pack("=i", 2**30))
    )
    with pytest.raises(EdgekitError, match=r"Cannot read .*a\.mat as a MATLAB file"):
        read_edges([tmp_path / "a.mat"])


@pytest.mark.parametrize("array", [np.array([{}]), np.zeros(5), np.zeros((4, 4), complex)])
def test_invalid_npy_file_raises_with_name(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(EdgekitError, match=r"a\.npy"):
        read_edges([tmp_path / "a.npy"])


def test_image_names_distinguish_annotators_from_dotted_names(tmp_path):
    for name in ("f.1.png", "f.2.png", "g/ann.png", "g/bob.png", "cafe\u0301.png"):
        save_image(tmp_path / name, LINES)

    def count_files(*names):
        return {name: len(paths) for name, paths in find_labels(tmp_path, names).items()}

    assert count_files("f", "g", "caf\xe9") == {"f": 2, "g": 2, "caf\xe9": 1}
    assert list(count_files("f.1", "f.2")) == ["cafe\u0301", "f.1", "f.2", "g/ann", "g/bob"]


def test_duplicate_label_names_raise(tmp_path):
    save_image(tmp_path / "a.png", LINES)
    save_boundaries(tmp_path / "a.mat", ANNOTATORS)
    with pytest.raises(EdgekitError, match=r"a\.mat and .*a\.png"):
        find_labels(tmp_path)


@pytest.mark.parametrize("stroke_width", [2, 3, 5])
def test_only_thick_annotators_are_thinned(stroke_width):
    original = np.stack(
        [ndimage.binary_dilation(LINES, np.ones((stroke_width, stroke_width))), LINES]
    )
    labels, was_thick = thin_if_thick(original)
    assert was_thick
    assert line_width(labels) == 1
    assert np.array_equal(labels[1], LINES)
    assert line_width(original[:1]) == pytest.approx(stroke_width, rel=0.3)


def test_benchmark_labels_match_scipy_and_are_not_thinned(shared_data):
    path = shared_data / "bsds500/groundTruth/test/100007.mat"
    expected = [
        cell["Boundaries"][0, 0] for cell in loadmat(path, spmatrix=False)["groundTruth"][0]
    ]
    assert np.array_equal(read_edges([path]), expected)
    mats, pngs = (find_labels(shared_data / "uded" / name) for name in ("gt_mat", "gt"))
    assert all(np.array_equal(read_edges(mats[name]), read_edges(pngs[name])) for name in pngs)
    biped = find_labels(shared_data / "biped/edges/edge_maps/test")
    for paths in ([path], *pngs.values(), *list(biped.values())[:10]):
        labels = read_edges(paths)
        assert thin_if_thick(labels)[0] is labels
