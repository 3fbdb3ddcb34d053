import logging
from types import SimpleNamespace

import pytest

from edgekit.training import throughput
from edgekit.training.throughput import Throughput, ThroughputMeter
from tests.training.runs import read_metric_rows, train_tiny


def test_meter_excludes_warmup_and_validation(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    meter = ThroughputMeter()
    for index in range(7):
        clock.now += 100 if index < 3 else 1
        meter.start_batch()
        clock.now += 3
        meter.add_work(8, matching_seconds=2)
        meter.end_batch()
        if index == 4:
            clock.now += 1000
            meter.restart_clock()
    assert meter.total == meter.pop_interval() == Throughput(32, 16, 4, 8)
    assert list(meter.total.to_metrics().values()) == [2, 0.25, 0.5]
    assert meter.pop_interval().to_metrics() == {}


@pytest.mark.parametrize(
    ("data_seconds", "matching_seconds", "is_accelerated", "expected"),
    [
        (3, 0, True, ["data.workers"]),
        (0, 3, True, ["matched.max_distance"]),
        (0.5, 0.5, True, []),
        (3, 3, False, []),
    ],
)
def test_summary_names_setting_for_long_wait(
    data_seconds, matching_seconds, is_accelerated, expected
):
    summary = Throughput(100, 10, data_seconds, matching_seconds).describe(is_accelerated)
    assert [key for key in ("data.workers", "matched.max_distance") if key in summary] == expected


def test_run_logs_throughput_and_matching_wait_once_head_attaches(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "edgekit"):
        train_tiny(tmp_path, "trainer.log_every_n_steps=2")
    assert "images per second" in caplog.text
    rows = read_metric_rows(tmp_path, "speed/images_per_second")
    assert [row["step"] for row in rows] == [4, 6, 8, 10, 12]
    assert [row["speed/matching_wait"] > 0 for row in rows] == [False, False, True, True, True]
