"""Training throughput, and the fractions of the time that a rank waits for data and matching."""

import time
from dataclasses import dataclass

_WARMUP_BATCHES = 3  # These include worker start-up, kernel selection and compilation.
_ADVICE_THRESHOLD = 0.1


@dataclass
class Throughput:
    """Totals over a number of batches."""

    image_count: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    matching_seconds: float = 0.0

    def to_metrics(self) -> dict[str, float]:
        """Return the rates by logging key, or nothing if no batch was timed."""
        if not self.seconds:
            return {}
        return {
            "speed/images_per_second": self.image_count / self.seconds,
            "speed/data_wait": self.data_seconds / self.seconds,
            "speed/matching_wait": self.matching_seconds / self.seconds,
        }

    def describe(self, is_accelerated: bool) -> str:
        """Summarize the totals, with the setting that would shorten each long wait.

        Args:
            is_accelerated: Whether the network runs on a GPU. On a CPU, loading and matching
                use the same cores as the network, so no setting overlaps them.
        """
        images_per_second, data_wait, matching_wait = self.to_metrics().values()
        sentences = [
            f"Training ran at {images_per_second:,.1f} images per second, and waited for data "
            f"{data_wait:.0%} of the time and for matching {matching_wait:.0%}."
        ]
        if is_accelerated and data_wait > _ADVICE_THRESHOLD:
            sentences.append(
                "To wait less for data, raise `data.workers`, with a CPU core for each."
            )
        if is_accelerated and matching_wait > _ADVICE_THRESHOLD:
            sentences.append(
                "To wait less for matching, give each rank more CPU cores, or lower "
                "`matched.max_distance`."
            )
        return " ".join(sentences)


class ThroughputMeter:
    """Times training batches on the host. Validation and the first batches are excluded.

    Attributes:
        total: The totals since construction.
    """

    def __init__(self) -> None:
        self.total, self._interval = Throughput(), Throughput()
        self._batch_count = 0
        self._previous_end_time = self._start_time = time.perf_counter()

    def restart_clock(self) -> None:
        """Exclude the time since the previous batch, such as that of a validation."""
        self._previous_end_time = time.perf_counter()

    def start_batch(self) -> None:
        """Record that a batch has arrived from the loader."""
        self._start_time = time.perf_counter()

    def add_work(self, image_count: int, matching_seconds: float) -> None:
        """Record the current batch's image count over all ranks, and its wait for matching."""
        for totals in self._active_totals:
            totals.image_count += image_count
            totals.matching_seconds += matching_seconds
            totals.data_seconds += self._start_time - self._previous_end_time

    def end_batch(self) -> None:
        """Record that the current batch's backward pass and optimizer step have been run."""
        end_time = time.perf_counter()
        for totals in self._active_totals:
            totals.seconds += end_time - self._previous_end_time
        self._previous_end_time = end_time
        self._batch_count += 1

    @property
    def _active_totals(self) -> tuple[Throughput, ...]:
        return (self.total, self._interval) if self._batch_count >= _WARMUP_BATCHES else ()

    def pop_interval(self) -> Throughput:
        """Return the totals since the previous call."""
        interval, self._interval = self._interval, Throughput()
        return interval
