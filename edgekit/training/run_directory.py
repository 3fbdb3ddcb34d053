"""The files of a run, and the rules that protect them and the user's files from overwriting."""

import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekit.datasets import Split
from edgekit.errors import EdgekitError
from edgekit.io import ownership
from edgekit.io.files import remove_partial_files
from edgekit.io.yaml import dump_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.file_names import BEST_FILE, LAST_FILE
from edgekit.models.torch_files import write_torch_file
from edgekit.recipe import Recipe
from edgekit.scoring.result import Result
from edgekit.training.lock import RunLock
from edgekit.training.resume import SavedRun

type SplitNames = Mapping[Split, list[str]]

_CONFLICT_ADVICE = "Move these files, or choose another --out"


class RunDirectory:
    """The output directory of a run. `path` is final once `acquire` or `attach` has returned.

    Args:
        path: The requested directory.
        resume: Accept a directory that is not empty.
        may_rename: Use `path-2`, `path-3`, ... if `path` exists, unless `resume` is set.
    """

    recipe = property(lambda self: self.path / "recipe.yaml")
    split = property(lambda self: self.path / "split.json")
    metrics = property(lambda self: self.path / "metrics.csv")
    best_checkpoint = property(lambda self: self.path / BEST_FILE)
    last_checkpoint = property(lambda self: self.path / LAST_FILE)
    scores = property(lambda self: self.path / "scores.json")
    digests = property(lambda self: self.path / "digests.json")
    samples = property(lambda self: self.path / "samples.png")
    map_cache = property(lambda self: self.path / ".edgekit-map-cache")

    def __init__(self, path: Path, resume: bool = False, may_rename: bool = False) -> None:
        self.path, self.resume, self._may_rename = path, resume, may_rename
        self._initial_save_time = self._get_save_time()
        self._lock: RunLock | None = None

    def acquire(self, resumed_run: SavedRun | None) -> str | None:
        """Create and lock the directory, on rank 0.

        Args:
            resumed_run: The run that continues from `last_checkpoint`, or None to start a new one.

        Returns:
            The lock's token, for `attach`.

        Raises:
            EdgekitError: If another run uses the directory, or files would be overwritten.
        """
        if not self.resume:
            self._select_empty_directory()
        elif self.best_checkpoint.exists() and not self.last_checkpoint.exists():
            raise EdgekitError(
                f"{self.path} has a best.ckpt but no last.ckpt to resume from, and starting again "
                "would overwrite it. Choose another --out."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = RunLock(self.path)
        self._lock.acquire()
        if self.resume and self._get_save_time() != self._initial_save_time:
            raise EdgekitError(
                f"Another run saved into {self.path} while this one was starting. Run the command "
                "again to resume from that checkpoint."
            )
        outputs = [self.best_checkpoint, self.samples, self.digests, self.scores]
        outputs.append(self.scores.with_suffix(".npz"))
        if not resumed_run:
            outputs += [self.recipe, self.split]
        elif not (resumed_run.digests and (self.path / ownership.MANIFEST_NAME).exists()):
            ownership.record_files(outputs)  # It predates the manifest, or was copied without it.
        if not self.last_checkpoint.exists():  # Appended rows make the manifest's digest stale.
            outputs.append(self.metrics)
        ownership.check_replaceable(outputs, advice=_CONFLICT_ADVICE)
        remove_partial_files(self.path, is_locked=True)
        if not resumed_run:
            self.remove_map_cache()
        return self._lock.token

    def attach(self, path: Path, token: str | None) -> None:
        """Use the directory that rank 0 has acquired, on another rank."""
        self.path, self._lock = path, RunLock(path, token)

    def release(self) -> None:
        """Let another run acquire the directory."""
        if self._lock:
            self._lock.release()

    def save_inputs(self, recipe: Recipe, split_names: SplitNames) -> None:
        """Write `recipe.yaml` and `split.json`, except where the user has edited them."""
        self.write_unless_edited(self.recipe, dump_yaml(recipe.to_dict()).encode())
        self.write_unless_edited(self.split, json.dumps(split_names, indent=1).encode())

    def write_unless_edited(self, path: Path, content: bytes) -> None:
        """Write a file that training does not depend on, but keep a version that the user wrote."""
        if not path.exists() or ownership.is_owned(path):
            ownership.write_owned_files({path: content}, advice=_CONFLICT_ADVICE)

    def save_training_state(self, state: dict[str, Any], is_best: bool = False) -> None:
        """Write `last.ckpt`, and with `is_best` the model in `state` to `best.ckpt`."""
        assert self._lock
        self._lock.verify()
        if is_best:
            self.save_best_checkpoint(Checkpoint.from_training_state(state, "The run"))
        write_torch_file(state, self.last_checkpoint)  # The run wrote it, or resumed from it.

    def save_best_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `best.ckpt`."""
        assert self._lock
        self._lock.verify()
        contents = {self.best_checkpoint: checkpoint.to_bytes()}
        ownership.write_owned_files(contents, advice=_CONFLICT_ADVICE)

    def save_scores(self, result: Result, digests: Mapping[str, str]) -> None:
        """Write the final scores, and the digests of the inputs that produced them."""
        contents = {self.path / name: content for name, content in result.render_files().items()}
        contents[self.digests] = json.dumps(digests, indent=1).encode()
        ownership.write_owned_files(contents, advice=_CONFLICT_ADVICE)

    def has_other_split(self, split_names: SplitNames) -> bool:
        """Return whether `split.json` lists other train or val images than `split_names`."""
        saved = json.loads(self.split.read_bytes()) if self.split.exists() else split_names
        return saved.get("train") != split_names["train"] or saved.get("val") != split_names["val"]

    def remove_map_cache(self) -> None:
        """Delete the cached maps of a teacher or a frozen detector."""
        shutil.rmtree(self.map_cache, ignore_errors=True)

    def _get_save_time(self) -> int | None:
        return self.last_checkpoint.stat().st_mtime_ns if self.last_checkpoint.exists() else None

    def _select_empty_directory(self) -> None:
        if self._may_rename:
            self.path = _create_numbered_directory(self.path)
        elif self.path.exists() and any(self.path.iterdir()):
            raise EdgekitError(
                f"{self.path} is not empty, and a run never overwrites it. Choose another --out, "
                "or pass --resume if it holds a run to continue."
            )


def _create_numbered_directory(requested_path: Path) -> Path:
    path = requested_path
    for number in itertools.count(2):
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            path = requested_path.with_name(f"{requested_path.name}-{number}")
    return path
