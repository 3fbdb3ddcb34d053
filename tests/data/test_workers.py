import pickle
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
from torch import multiprocessing

from edgekit.data.workers import SharedCache
from tests.training.runs import assert_same_weights, load_weights, train_tiny


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.cluster)])
def test_spawned_workers_give_identical_distilled_weights(tmp_path, method):
    settings = ["trainer.max_epochs=2", "distill.teacher=default", "data.augment.colour=0.5"]
    without_workers = train_tiny(tmp_path / "without-workers", *settings).folder
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        with_workers = train_tiny(tmp_path / "with-workers", *settings, "data.workers=1").folder
    finally:
        multiprocessing.set_start_method(start_method, force=True)
    assert_same_weights(
        load_weights(without_workers / "last.ckpt"), load_weights(with_workers / "last.ckpt")
    )


def test_cache_is_shared_or_empty_if_shared_memory_is_full(monkeypatch):
    def send_to_worker(cache):
        return pickle.loads(ForkingPickler.dumps(cache))

    cache = SharedCache({0: np.arange(5), 1: np.ones((3, 3), bool)})
    received = send_to_worker(cache)
    cache[0][2] = 7
    assert received[0].tolist() == [0, 1, 7, 3, 4]
    assert received[1].all()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    assert send_to_worker(SharedCache({0: np.arange(5)})) == {}


def test_worker_imports_no_unused_heavy_package():
    code = (
        "import sys, edgekit.data.workers, edgekit.data.sampler, edgekit.data.collation\n"
        "from edgekit.data.augmentation import AugmentConfig, Augmenter\n"
        "Augmenter(8, AugmentConfig(rotate=9, blank=0.1, colour=1), True)\n"
        "print(*{'lightning', 'wandb', 'albumentations', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
