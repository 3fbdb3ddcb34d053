import numpy as np
import pytest
import torch

from edgekit import Sample
from edgekit.data.collation import PackedBatch, collate
from edgekit.data.conversion import to_batch


@pytest.mark.parametrize("class_axes", [(), (3,)])
@pytest.mark.parametrize("width", [1, 7, 64, 65, 130])
def test_packing_round_trips_on_device_and_host(width, class_axes):
    rng, shape = np.random.default_rng(width), (5, width)
    samples = [
        Sample(
            rng.integers(0, 256, (*shape, 4), np.uint8),
            rng.random((*class_axes, annotator_count, *shape)) < 0.5,
            rng.random(shape) < 0.3 if annotator_count == 1 else None,
        )
        for annotator_count in (2, 1, 0)
    ]
    batch = PackedBatch.from_samples(samples).to("cpu")
    assert batch.labels.shape == (3, *class_axes, 2, *shape)
    assert batch.annotators.tolist() == [2, 1, 0]
    expected_valid = np.ones(shape, bool), ~samples[1].ignore, np.zeros(shape, bool)
    for index, (sample, count) in enumerate(zip(samples, (2, 1, 0), strict=True)):
        assert np.array_equal(batch.images[index].permute(1, 2, 0), sample.photo)
        assert np.array_equal(batch.labels[index][..., :count, :, :], sample.labels)
        assert not batch.labels[index][..., count:, :, :].any()
        assert np.array_equal(batch.valid[index, 0], expected_valid[index])
        host_labels, host_valid = batch.get_host_labels().unpack_image(index)
        assert np.array_equal(host_labels.reshape(sample.labels.shape), sample.labels)
        assert np.array_equal(host_valid, expected_valid[index])


def test_collate_returns_dict_of_tensors():
    batch = collate([Sample(np.zeros((4, 6, 3), np.uint8), np.eye(4, 6, dtype=bool)[None])])
    shapes = {name: tuple(tensor.shape) for name, tensor in batch.items()}
    assert shapes == {
        "images": (1, 3, 4, 6),
        "labels": (1, 1, 4, 6),
        "annotators": (1,),
        "valid": (1, 1, 4, 6),
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inplace", [False, True])
def test_modified_labels_invalidate_host_copy(mode, inplace):
    sample = Sample(np.zeros((4, 6, 3), np.uint8), np.eye(4, 6, dtype=bool)[None])
    with mode():
        batch = PackedBatch.from_samples([sample]).to("cpu")
        assert to_batch(batch, 3, 1).get_host_labels() is batch.get_host_labels() is not None
        if inplace:
            batch["labels"][0].logical_not_()
        else:
            batch["labels"] = ~batch["labels"]
        labels, _ = to_batch(batch, 3, 1).pack_labels().unpack_image(0)
    assert np.array_equal(labels[0], ~sample.labels)


def test_batches_read_like_dicts():
    packed = PackedBatch.from_samples(
        [Sample(np.zeros((4, 6, 3), np.uint8), np.ones((1, 4, 6), bool))]
    )
    for batch in packed, packed.to("cpu"):
        assert list(dict(batch.items())) == ["images", "labels", "annotators", "valid"]
        assert ("labels" in batch, "teacher_maps" in batch) == (True, False)
        assert batch.get("teacher_maps", 7) == 7
        assert batch["labels"] is batch["labels"]
    packed.images = packed.images + 1
    assert packed["images"].min() == packed.to("cpu").images.min() == 1
