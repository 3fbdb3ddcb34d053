"""All migrations of stored checkpoints, training states, recipes and ONNX exports.

| Checkpoint format | Contents |
|---|---|
| 1 | A torch file with a recipe and weights, beside any state of Lightning's. |
| 2 | A `ModelConfig` with every default filled in. A model file is in safetensors format. |
| 3 | `ModelConfig` also has `in_channels` and `class_names`. |

A lower layer reads stored scores, and migrates them in
`edgekit.scoring.migrations.migrate_scores`.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from torch import nn

CHECKPOINT_FORMAT = 3
EXPORT_FORMAT = 2
"""The format of an ONNX export's metadata. 2 added `in_channels` and `class_names`."""

# For each format, the recipe keys that it may lack and whose current default differs from the
# value that it used. An entry is (section, component name or None for any, values).
_LEGACY_DEFAULTS: dict[int, list[tuple[str, str | None, dict[str, Any]]]] = {
    1: [("matched", None, {"margin": 0}), ("data", None, {"whole_scenes": False})],
    2: [("loss", "tracing", {"boundary": 4.0, "texture": 0.05, "radius": 3})],
}

# Format 1 stored neither the package of a detector nor the defaults of its options.
_FORMAT_1_PACKAGES = {
    "diffusion": "edgekit-diffusion",
    "hed": "edgekit-hed",
    "sauge": "edgekit-sauge",
}
_FORMAT_1_DETECTOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "gearnet": {
        "backbone": "vgg16.tv_in1k",
        "pretrained": True,
        "encoders": None,
        "widths": None,
        "decoder": None,
        "fine_level": None,
        "output_stride": None,
        "freeze_norm": True,
    },
    "outline": {
        "backbone": "resnet18.a1_in1k",
        "widths": [32, 48, 64, 96],
        "foundation": None,
        "patch": 14,
        "drop_path": 0.0,
        "context": 166,
        "pretrained": True,
    },
    "pidinet": {"size": "base", "light": False, "schedule": "carv4"},
    "ranked": {
        "backbone": "swin_tiny_patch4_window7_224.ms_in1k",
        "pretrained": True,
        "width": 512,
        "stride": 4,
        "batch_norm": False,
        "drop_path": 0.2,
        "window": 320,
        "overlap": 40,
    },
}
_FORMAT_1_RENAMED_KEYS = {r"^_loss\.": "loss_state."}
_FORMAT_1_RENAMED_OUTLINE_KEYS = {
    r"(?<=detector\.)sideways\.": "lateral.",
    r"(?<=detector\.)upward\.": "top_down.",
}


def migrate_checkpoint(record: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a Lightning checkpoint, or the metadata of a model file, to the current format.

    Args:
        record: The stored data, with an `edgekit_format` from 1 to `CHECKPOINT_FORMAT`.

    Returns:
        A copy whose `recipe` states the values that the release which wrote it used.
    """
    version = record["edgekit_format"]
    migrated = _migrate_format_1(dict(record)) if version == 1 else dict(record)
    if isinstance(migrated.get("recipe"), dict):
        migrated["recipe"] = _fill_legacy_defaults(migrated["recipe"], version)
    return migrated | {"edgekit_format": CHECKPOINT_FORMAT}


def restore_legacy_defaults(
    recipe: Mapping[str, Any], saved_recipe: Mapping[str, Any]
) -> dict[str, Any]:
    """Give the recipe of a resumed run the former defaults that the run began with.

    The decision depends on `saved_recipe` and not on the format, because a resumed run saves in
    the current format and may be resumed again.

    Args:
        recipe: The unvalidated recipe that the command names.
        saved_recipe: The migrated recipe in the run's last checkpoint.

    Returns:
        A copy of `recipe`. Keys that it states are unchanged.
    """
    restored = dict(recipe)
    for entries in _LEGACY_DEFAULTS.values():
        for section, component_name, values in entries:
            if _has_section(restored, section, component_name):
                saved = saved_recipe.get(section) or {}
                in_use = {key: value for key, value in values.items() if saved.get(key) == value}
                restored[section] = in_use | restored[section]
    return restored


def migrate_module_state(state_dict: dict[str, Any], prefix: str, has_head: bool) -> None:
    """Adapt a state dict in place, before a `DetectorModule` loads it.

    Args:
        state_dict: The stored state. Format 1 lacks the module's extra state.
        prefix: The prefix of the module's keys.
        has_head: Whether the module has a head. If not, a stored head that was never attached is
            removed.
    """
    state_dict.setdefault(f"{prefix}_extra_state", None)
    head_prefix = f"{prefix}model.head."
    if not has_head and not state_dict.get(f"{head_prefix}_extra_state"):
        for key in [key for key in state_dict if key.startswith(head_prefix)]:
            del state_dict[key]


def migrate_optimizer_state(
    checkpoint: dict[str, Any], module: "nn.Module", loss: "nn.Module", learning_rate: float
) -> None:
    """Add a parameter group for the loss, which format 1 omitted from the optimizer, in place.

    Args:
        checkpoint: A Lightning checkpoint. One that has the group already is unchanged.
        module: The module that resumes, including `loss`.
        loss: The module that holds the loss's parameters.
        learning_rate: The initial learning rate of the new group.
    """
    if not (loss_count := _count_trainable(loss.parameters())):
        return
    optimizers = checkpoint.get("optimizer_states", ())
    for optimizer, scheduler in zip(optimizers, checkpoint.get("lr_schedulers", ()), strict=True):
        groups = optimizer["param_groups"]
        stored_count = sum(len(group["params"]) for group in groups)
        if stored_count + loss_count == _count_trainable(module.parameters()):
            indices = list(range(stored_count, stored_count + loss_count))
            groups.append(
                groups[0] | {"params": indices, "weight_decay": 0.0, "initial_lr": learning_rate}
            )
            scheduler["base_lrs"].append(learning_rate)
            scheduler["lr_lambdas"].append(None)


def migrate_split(
    config: ModelConfig, recipe: Mapping[str, Any], run_directory: Path
) -> ModelConfig:
    """Add the split that format 1 stored in the run's `split.json` instead of the checkpoint.

    Args:
        config: The model's config. It is returned unchanged if it has a split.
        recipe: The recipe that trained the model. Only a `folder` data set drew a random split.
        run_directory: The directory that contains the checkpoint.

    Raises:
        EdgekitError: If `split.json` is malformed.
    """
    if config.seen or (recipe.get("data") or {}).get("name") != "folder":
        return config
    from edgekit.datasets.splits.files import read_split

    path = run_directory / "split.json"
    split_names = read_split(path) if path.exists() else {}
    fingerprint = DatasetFingerprint.model_validate({"split": split_names})
    return config.model_copy(update={"seen": fingerprint})


def migrate_export(record: Any, path: Path) -> dict[str, Any]:
    """Convert the metadata of an ONNX export to the current format.

    Format 1 needs no change: the defaults of `ModelConfig` are three channels and one class.

    Args:
        record: The parsed JSON under the metadata key "edgekit", or None if there is none.
        path: The file, for error messages.

    Raises:
        EdgekitError: If the metadata is missing, or has a newer format.
    """
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int) or version < 1:
        raise EdgekitError(
            f"{path} lacks edgekit's metadata, which gives its task and threshold. Write it "
            "again with `edgekit export`."
        )
    if version > EXPORT_FORMAT:
        raise EdgekitError(
            f"{path} has export format {version}, newer than this edgekit's {EXPORT_FORMAT}. "
            "Upgrade edgekit."
        )
    return record | {"format": EXPORT_FORMAT}


def _count_trainable(parameters: Iterable["nn.Parameter"]) -> int:
    return sum(parameter.requires_grad for parameter in parameters)


def _has_section(recipe: Mapping[str, Any], section: str, component_name: str | None) -> bool:
    values = recipe.get(section)
    return isinstance(values, dict) and component_name in (None, values.get("name"))


def _fill_legacy_defaults(recipe: Mapping[str, Any], version: int) -> dict[str, Any]:
    filled = dict(recipe)
    for legacy_version in range(version, CHECKPOINT_FORMAT):
        for section, component_name, values in _LEGACY_DEFAULTS.get(legacy_version, ()):
            if _has_section(filled, section, component_name):
                filled[section] = values | filled[section]
    return filled


def _migrate_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1 to the layout of a Lightning checkpoint of format 2."""
    import torch

    recipe, weights = record["recipe"], record.pop("weights")
    config = _build_format_1_config(recipe, weights)
    stored_state = record.get("state_dict", {})
    current_state = {
        key: value for key, value in stored_state.items() if not key.startswith("average.")
    }
    # `weights` is what prediction uses: the moving average, if the run had one.
    final_state = current_state | {f"model.{key}": value for key, value in weights.items()}
    migrated = record | {
        "model": config,
        "state_dict": _migrate_format_1_state(final_state, config["detector"]),
    }
    if not recipe.get("data"):  # Only imported weights had no data section.
        migrated["recipe"] = recipe | {"imported_from": None}
    if len(current_state) < len(stored_state):  # The keys of Lightning's WeightAveraging.
        migrated["current_model_state"] = _migrate_format_1_state(current_state, config["detector"])
        migrated["averaging_state"] = {"n_averaged": torch.tensor(record["global_step"])}
    if "global_step" in record:
        migrated["DataModule"] = {"step": record["global_step"]}
        migrated["wandb_id"] = record["callbacks"].get("WandbMirror", {}).get("id")
    return migrated


def _build_format_1_config(recipe: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    detector_name, data = recipe["detector"]["name"], recipe.get("data")
    datasets = [data, *data.get("extra", ())] if data else []
    head = None
    if recipe.get("matched") and bool(weights["head._extra_state"]):
        head = {key: recipe["matched"][key] for key in ("widths", "dilations")}
    return {
        "task": recipe.get("task", "edge"),
        "detector": _FORMAT_1_DETECTOR_DEFAULTS.get(detector_name, {}) | recipe["detector"],
        "package": _FORMAT_1_PACKAGES.get(detector_name),
        "head": head,
        "predict": recipe.get("predict", {}),
        "trained_on": [dataset["name"] for dataset in datasets] or ["unknown data (imported)"],
    }


def _migrate_format_1_state(
    state_dict: Mapping[str, Any], detector: Mapping[str, Any]
) -> dict[str, Any]:
    import torch

    is_outline = detector["name"] == "outline"
    renamed_keys = _FORMAT_1_RENAMED_KEYS | (_FORMAT_1_RENAMED_OUTLINE_KEYS if is_outline else {})
    keys = list(state_dict)
    for pattern, replacement in renamed_keys.items():
        keys = [re.sub(pattern, replacement, key) for key in keys]
    migrated = {"_extra_state": None} | dict(zip(keys, state_dict.values(), strict=True))
    if is_outline and detector["foundation"]:
        # The foundation model was trained with the backbone's normalization, and must keep it.
        migrated["model.detector.foundation.renormalise.gain"] = torch.ones(3, 1, 1)
        migrated["model.detector.foundation.renormalise.offset"] = torch.zeros(3, 1, 1)
    return migrated
