"""The `metrics.csv` of a run."""

import csv
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, override

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from edgekit.io.ownership import write_owned_files


class RunCSVLogger(Logger):
    """Appends metrics to a CSV file, which Lightning's `CSVLogger` would delete on a resume.

    The `step` column counts completed steps, whereas Lightning passes the index of the last one.

    Args:
        path: The CSV file.
        start_step: The step at which the run resumes. Later rows are removed, because a killed
            run may have logged past its checkpoint.
    """

    def __init__(self, path: Path, start_step: int) -> None:
        super().__init__()
        self._path, self._start_step = path, start_step
        self._columns = ["step"]
        self._rewrite_file(lambda row: int(row["step"]) <= start_step)

    @property
    @override
    def name(self) -> str:
        return ""

    @property
    @override
    def version(self) -> str:
        return ""

    @property
    @override
    def save_dir(self) -> str:
        return str(self._path.parent)

    @override
    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the hyperparameters are in `recipe.yaml`."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {**metrics, "step": self._start_step if step is None else step + 1}
        if row["step"] == self._start_step and _has_val_scores(row):
            # The resumed run repeats a validation that it may have logged before it was killed.
            self._rewrite_file(
                lambda old: int(old["step"]) < row["step"] or not _has_val_scores(old)
            )
        if row.keys() - self._columns:
            self._columns += row.keys()
            self._rewrite_file(lambda _: True)
        with self._path.open("a", encoding="utf-8", newline="") as file:
            values = {
                key: value.item() if isinstance(value, Tensor) else value
                for key, value in row.items()
            }
            csv.DictWriter(file, self._columns).writerow(values)

    @rank_zero_only
    def _rewrite_file(self, keep_row: Callable[[dict[str, str]], bool]) -> None:
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        reader = csv.DictReader(text.split("\n")[:-1])  # A killed run may leave a partial line.
        self._columns = sorted({*self._columns, *(reader.fieldnames or ())})
        writer = csv.DictWriter(output := io.StringIO(), self._columns)
        writer.writeheader()
        writer.writerows(row for row in reader if keep_row(row))
        # The user's edits are among the rows that were read, so this loses none.
        write_owned_files({self._path: output.getvalue().encode()}, overwrite=True)


def _has_val_scores(row: Mapping[str, Any]) -> bool:
    return any(key.startswith("val/") and value not in ("", None) for key, value in row.items())
