"""Long-running matching is canceled when its caller is interrupted."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from edgekit._utils.parallel import get_stop_flag, map_in_threads
from edgekit.scoring.counts import count_matches


@pytest.mark.parametrize("annotator_count", [1, 2])
def test_interrupt_cancels_kernels_without_partial_counts(annotator_count):
    rng = np.random.default_rng(0)
    prediction = rng.integers(0, 256, (1500, 1500), np.uint8)
    labels = rng.random((annotator_count, 1500, 1500)) < 0.3
    started, outcomes = threading.Event(), []

    def count_after_cancellation(_):
        try:
            with get_stop_flag() as stop_flag:
                started.set()
                while not stop_flag[0]:
                    threading.Event().wait(0.01)
                outcomes.append(
                    count_matches(prediction, labels, tolerance=0.02, thresholds=99, thin=False)
                )
        except CancelledError as error:
            outcomes.append(error)

    def generate_until_interrupt():
        yield "an image"
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(map_in_threads(count_after_cancellation, generate_until_interrupt(), workers=1))
    assert [type(outcome) for outcome in outcomes] == [CancelledError]
