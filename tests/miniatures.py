"""Miniature data sets, each in the layout and file formats of its download."""

import json
import struct
import zlib
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.sparse import csc_array

from edgekit.datasets.shapes import Shapes

SIZES = ((40, 56), (56, 40))
MINIATURE_WRITERS = {}


def write_miniature(name, root, task="edge", first_seed=0):
    """Write a data set under `root`, and return the recipe options that read it.

    A different `first_seed` gives different images.
    """
    if name == "shapes":
        return {"size": 48, "train": 4, "val": 2, "test": 2}
    options = MINIATURE_WRITERS[name](MiniatureWriter(Path(root), task, first_seed)) or {}
    return {"root": str(root), **options}


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels).save(
        path, **options
    )


def make_texture(seed, size=48):
    """Return smooth gray noise, uint8 (size, size), that is unique to `seed`."""
    field = gaussian_filter(np.random.default_rng(seed).random((size, size)), size / 32)
    return ((field - field.min()) / np.ptp(field) * 255).astype(np.uint8)


def write_png_header(path, width, height):
    """Write a PNG file that declares a size but contains no pixel data."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT"]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def save_mat(path, **variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables, do_compression=True)


def make_cell_array(items):
    array = np.empty((1, len(items)), object)
    for index, item in enumerate(items):
        array[0, index] = item
    return array


def save_boundaries(path, labels):
    """Write a .mat file with the structure of BSDS500's labels."""
    structs = [
        {"Segmentation": np.ones(label.shape, np.uint16), "Boundaries": label.astype(np.uint8)}
        for label in labels
    ]
    save_mat(path, groundTruth=make_cell_array(structs))


class MiniatureWriter:
    """Writes generated images, all different from each other, and their labels."""

    def __init__(self, root, task, first_seed=0):
        self.root, self.task, self.seeds = root, task, count(first_seed)

    def write_image(self, path, task="edge", annotators=1):
        """Write an image and return its labels, bool (A, H, W)."""
        seed = next(self.seeds)
        height, width = SIZES[seed % 2]
        sample = Shapes(task, size=56, annotators=annotators, seed=seed).sources("train")[0].read()
        save_image(self.root / path, sample.photo[:height, :width])
        return sample.labels[:, :height, :width]

    def write_pair(self, image_path, label_path, task="edge"):
        save_image(self.root / label_path, self.write_image(image_path, task)[0])

    def write_augmented_copies(self, image_template, label_template, directories, annotators=1):
        """Write an image and its vote map to each directory, mirrored in every second one."""
        first_path = image_template.format(directories[0])
        votes = np.round(255 * self.write_image(first_path, annotators=annotators).mean(0))
        pixels = np.array(Image.open(self.root / first_path))
        for index, directory in enumerate(directories):
            step = (-1) ** index
            save_image(self.root / image_template.format(directory), pixels[:, ::step])
            label_path = self.root / label_template.format(directory.replace("data", "gt"))
            save_image(label_path, votes.astype(np.uint8)[:, ::step])


def register_miniature(dataset_name):
    return lambda function: MINIATURE_WRITERS.setdefault(dataset_name, function)


def enumerate_subsets(**sizes):
    """Return (subset, image number) pairs, numbered consecutively across the subsets."""
    numbers = count(1)
    return [(subset, next(numbers)) for subset, size in sizes.items() for _ in range(size)]


@register_miniature("folder")
def write_directory(writer):
    for subset, number in enumerate_subsets(train=4, val=2, test=2):
        writer.write_pair(
            f"images/{subset}/{number}.jpg", f"labels/{subset}/{number}.png", writer.task
        )


@register_miniature("photos")
def write_unlabeled_images(writer):
    for number in range(4):
        writer.write_image(f"album {number % 2}/{number}.jpg")


@register_miniature("pairs")
def write_pair_lists(writer):
    lists = {"train": [], "test": []}
    for subset, number in enumerate_subsets(train=5, test=2):
        lists[subset].append((f"imgs/{number}.jpg", f"gt/{number}.png"))
        writer.write_pair(*lists[subset][-1], writer.task)
    (writer.root / "train_pair.lst").write_text("\n".join(map(" ".join, lists["train"])))
    (writer.root / "test_pair.lst").write_text(json.dumps(lists["test"]))
    return {"train": "train_pair.lst", "test": "test_pair.lst"}


@register_miniature("bsds500")
def write_bsds500(writer):
    data = "BSR/BSDS500/data"
    for subset, number in enumerate_subsets(train=4, val=2, test=2):
        labels = writer.write_image(
            f"{data}/images/{subset}/{number}.jpg", annotators=4 + number % 3
        )
        save_boundaries(writer.root / f"{data}/groundTruth/{subset}/{number}.mat", labels)
        (writer.root / f"{data}/images/{subset}/Thumbs.db").write_bytes(b"\xd0\xcf")


@register_miniature("hed_bsds")
def write_hed_bsds(writer):
    directories = [
        f"aug_data{scale}/0.0_1_{flip}" for scale in ("", "_scale_1.5") for flip in (0, 1)
    ]
    for number in range(4):
        writer.write_augmented_copies(
            f"HED-BSDS/train/{{}}/{number}.jpg", f"HED-BSDS/train/{{}}/{number}.png", directories, 5
        )
    for number in (4, 5):
        labels = writer.write_image(f"HED-BSDS/test/{number}.jpg", annotators=5)
        save_boundaries(writer.root / f"BSR/BSDS500/data/groundTruth/test/{number}.mat", labels)
    return {"root": str(writer.root / "HED-BSDS"), "test_labels": str(writer.root / "BSR")}


@register_miniature("pascal")
def write_pascal(writer):
    for number in range(4):
        path = f"PASCAL/{{}}/2008_00000{number}"
        writer.write_augmented_copies(
            f"{path}.jpg", f"{path}.png", ["aug_data/0.0_0", "aug_data/0.0_1"]
        )


@register_miniature("nyudv2")
def write_nyudv2(writer):
    for subset, number in enumerate_subsets(train=5, test=2):
        name = f"img_500{number}"
        rgb, hha = ("Images/images", "HHA/HHA") if subset == "train" else ("Images", "HHA")
        labels = writer.write_image(f"NYUD/{subset}/{rgb}/{name}.png")
        pixels = np.array(Image.open(writer.root / f"NYUD/{subset}/{rgb}/{name}.png"))
        save_image(writer.root / f"NYUD/{subset}/{hha}/{name}.png", 255 - pixels)
        if subset == "train":
            save_image(writer.root / f"NYUD/train/GT/GT/{name}.png", labels[0])
            save_image(writer.root / f"NYUD/train/GT/GT_flip/{name}.png", labels[0, :, ::-1])
            save_image(writer.root / f"NYUD/train/{rgb}_flip/{name}.png", pixels[:, ::-1])
        save_boundaries(writer.root / f"NYUD/groundTruth/{name}.mat", labels)


@register_miniature("biped")
def write_biped(writer):
    for subset, number in enumerate_subsets(train=5, test=2):
        path = f"{'train/rgbr/real' if subset == 'train' else 'test/rgbr'}/RGB_00{number}"
        writer.write_pair(f"BIPED/edges/imgs/{path}.jpg", f"BIPED/edges/edge_maps/{path}.png")


@register_miniature("multicue")
def write_multicue(writer):
    for number in range(10):
        name = f"clip_{number // 2}_left_{number}9"
        writer.write_image(f"multicue/images/{name.replace('left', 'right')}.png")
        labels = writer.write_image(f"multicue/images/{name}.png", annotators=6)
        for label_kind, annotators in (("edges", 6), ("boundaries", 5)):
            for annotator, label in enumerate(labels[:annotators], 1):
                save_image(
                    writer.root
                    / f"multicue/ground-truth/images/{label_kind}/{name}.{annotator}.png",
                    label,
                )


@register_miniature("uded")
def write_uded(writer):
    for number in range(4):
        writer.write_pair(
            f"UDED/imgs/0{number}-img_{number}.png", f"UDED/gt/0{number}-img_{number}.png"
        )


@register_miniature("brind")
def write_brind(writer):
    for subset, number in enumerate_subsets(train=5, test=2):
        image_directory, label_directory = ("train_imgs/imgs_all", "train_gt/gt_all")
        if subset == "test":
            image_directory, label_directory = "test_imgs", "test_gt"
        label = writer.write_image(f"{image_directory}/{number}.jpg")[0]
        levels = 253 + np.arange(label.shape[1]) % 3
        save_image(
            writer.root / f"{label_directory}/{number}.png", (label * levels).astype(np.uint8)
        )


@register_miniature("ecssd")
def write_ecssd(writer):
    for number in range(5):
        writer.write_pair(
            f"images/020{number}.jpg", f"ground_truth_mask/020{number}.png", "saliency"
        )


@register_miniature("dut_omron")
def write_dut_omron(writer):
    for number in range(5):
        image_path = f"DUT-OMRON-image/DUT-OMRON-image/sun_{number}.jpg"
        writer.write_pair(
            image_path, f"DUT-OMRON-gt/pixelwiseGT-new-PNG/sun_{number}.png", "saliency"
        )
    (writer.root / "__MACOSX/DUT-OMRON-image").mkdir(parents=True, exist_ok=True)


@register_miniature("sod")
def write_sod(writer):
    (writer.root / "SOD/masks").mkdir(parents=True, exist_ok=True)
    for subset, number in enumerate_subsets(train=3, val=2, test=1):
        mask = writer.write_image(f"BSDS500/data/images/{subset}/{number}.jpg", "saliency")[0]
        if subset != "test":
            Image.fromarray(mask).save(writer.root / f"SOD/masks/{number}.png")
    return {"root": str(writer.root / "SOD"), "photos": str(writer.root / "BSDS500")}


@register_miniature("duts")
def write_duts(writer):
    for subset, number in enumerate_subsets(TR=5, TE=2):
        path = f"DUTS-{subset}/DUTS-{subset}"
        writer.write_pair(f"{path}-Image/n0{number}.jpg", f"{path}-Mask/n0{number}.png", "saliency")
    writer.write_image("DUTS-TE/DUTS-TE-Mask/n00.png")
    writer.write_image("DUTS-TE/DUTS-TE-Mask/n06.jpg")


@register_miniature("msra_b")
def write_msra_b(writer):
    lists = {"train": "", "valid": "", "test": ""}
    for subset, number in enumerate_subsets(train=4, valid=2, test=2):
        writer.write_pair(
            f"MSRA-B/Imgs/0_1_{number}.jpg", f"MSRA-B/Imgs/0_1_{number}.png", "saliency"
        )
        lists[subset] += f"0_1_{number}.png\r\n"
    for subset, text in lists.items():
        (writer.root / f"{subset}_cvpr2013.txt").write_text(text)


@register_miniature("hku_is")
def write_hku_is(writer):
    lists = {"train": [], "val": [], "test": []}
    for subset, number in enumerate_subsets(train=4, val=2, test=2):
        writer.write_pair(f"HKU-IS/imgs/000{number}.png", f"HKU-IS/gt/000{number}.png", "saliency")
        lists[subset].append(f"000{number}.png")
    for subset, names in lists.items():
        save_mat(
            writer.root / f"HKU-IS/{subset}ImgSet.mat",
            **{f"{subset}ImgSet": make_cell_array(names).T},
        )


@register_miniature("horses")
def write_horses(writer):
    for number in (1, 2, 3, 4, 228, 229, 328):
        mask = writer.write_image(f"weizmann_horse_db/rgb/horse{number:03}.jpg", "saliency")[0]
        path = writer.root / f"weizmann_horse_db/figure_ground/horse{number:03}.jpg"
        save_image(path, mask[::2, ::2])


def _write_skeletons(writer, directory, variable):
    for subset, number in enumerate_subsets(train=5, test=2):
        skeleton = writer.write_image(f"{directory}/images/{subset}/{number:032x}.jpg", "skeleton")[
            0
        ].astype(np.uint8)
        path = writer.root / f"{directory}/groundTruth/{subset}/{number:032x}.mat"
        save_mat(path, edge=np.eye(*skeleton.shape), **{variable: skeleton})


@register_miniature("sk_large")
def write_sk_large(writer):
    _write_skeletons(writer, "SK-LARGE", "symmetry")


@register_miniature("sym_pascal")
def write_sym_pascal(writer):
    for subset, number in enumerate_subsets(train=5, test=2):
        directory, name = "SymPASCAL-by-KZ", f"{subset}/2007_{number:06}"
        skeleton = writer.write_image(f"{directory}/images/{name}.jpg", "skeleton")[0].astype(
            np.uint8
        )
        variables = {"edge": np.eye(*skeleton.shape), "skeleton": skeleton}
        path = writer.root / f"{directory}/groundTruth/{name}.mat"
        save_mat(path, **(variables if subset == "train" else {"symmetry": skeleton}))


@register_miniature("wh_symmax")
def write_wh_symmax(writer):
    _write_skeletons(writer, "wh-symmax", "sym")


def draw_objects(shape):
    """Return the instance ids of two touching rectangles and a separate one, uint8 `shape`."""
    instance_ids = np.zeros(shape, np.uint8)
    instance_ids[8:20, 8:20], instance_ids[8:20, 20:32], instance_ids[24:33, 10:30] = 1, 2, 3
    return instance_ids


@register_miniature("sbd")
def write_sbd(writer):
    data, names = writer.root / "benchmark_RELEASE/dataset", {"train": [], "val": []}
    for subset, number in enumerate_subsets(train=5, val=2):
        names[subset].append(name := f"2008_{number:06}")
        instance_ids = draw_objects(writer.write_image(data / f"img/{name}.jpg").shape[1:])
        class_ids = np.uint8([0, 15, 15, 7])[instance_ids]
        masks = [class_ids == value for value in range(1, 21)]
        boundaries = make_cell_array([csc_array(mask & ~binary_erosion(mask)) for mask in masks])
        save_mat(
            data / f"cls/{name}.mat", GTcls={"Boundaries": boundaries, "Segmentation": class_ids}
        )
        save_mat(data / f"inst/{name}.mat", GTinst={"Segmentation": instance_ids})
    for subset, subset_names in names.items():
        (data / f"{subset}.txt").write_text("\n".join(subset_names) + "\n")


@register_miniature("cityscapes")
def write_cityscapes(writer):
    for subset, number in enumerate_subsets(train=5, val=2, test=1):
        name = f"{subset}/ulm/ulm_{number:06}_000019"
        object_ids = draw_objects(
            writer.write_image(f"leftImg8bit/{name}_leftImg8bit.png").shape[1:]
        )
        object_ids[-4:] = 4
        for kind, values in {
            "labelIds": np.uint8([7, 26, 26, 24, 3]),
            "instanceIds": np.uint16([7, 26000, 26001, 24000, 3]),
        }.items():
            save_image(writer.root / f"gtFine/{name}_gtFine_{kind}.png", values[object_ids])
