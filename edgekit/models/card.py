"""The model card that `edgekit push` generates."""

import json
import textwrap
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekit.config.tasks import TASKS
from edgekit.io.ownership import is_owned
from edgekit.io.yaml import dump_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.file_names import BEST_FILE, MODEL_FILE
from edgekit.registry import __version__
from edgekit.scoring.result import SCORES_FILE

_CHECKSUM_PREFIX = b"<!-- edgekit checksum: "
_TEMPLATE = """\
---
library_name: edgekit
pipeline_tag: image-segmentation
tags: [edgekit, {task}-detection]
---

# An edgekit model

This model was published by edgekit {version}, for the task `{task}`. `{model_file}` is a
safetensors file, and loading it runs no code. It contains no paths and no names of training images.

## Usage

    edgekit predict photo.jpg --model {source} --out maps

Or in Python:

    import edgekit

    model = edgekit.load("{source}")
    probabilities = model("photo.jpg")
{scores}
## Configuration and training data

{config}
The weights are subject to the licenses of the data under `trained_on`,
and of any pretrained backbone.

"""


def format_model_card(checkpoint: Checkpoint, source: str, scores: Mapping[str, Any]) -> bytes:
    """Return the card in Markdown, with the Hub's metadata and a checksum.

    Args:
        checkpoint: The model, without private data.
        source: What readers pass to `edgekit.load`.
        scores: The result of `read_run_scores`.
    """
    config = checkpoint.config.to_dict() | {"weights_sha256": checkpoint.compute_digest()}
    del config["seen"]
    fields = {key: value for key, value in config.items() if value not in (None, [])}
    text = _TEMPLATE.format(
        version=__version__,
        task=checkpoint.config.task,
        model_file=MODEL_FILE,
        source=source,
        scores=f"\n## Final scores of the run\n\n{_format_code_block(scores)}" if scores else "",
        config=_format_code_block(fields),
    )
    return _append_checksum(text.encode())


def is_generated_card(card: bytes) -> bool:
    """Return whether `card` is an unedited result of `format_model_card`."""
    return card == _append_checksum(card.rpartition(_CHECKSUM_PREFIX)[0])


def read_run_scores(model_path: Path) -> dict[str, Any]:
    """Return the final scores if `model_path` is a run's unmodified best model, without names."""
    scores_path = model_path.with_name(SCORES_FILE)
    if not (model_path.name == BEST_FILE and all(map(is_owned, (model_path, scores_path)))):
        return {}
    scores = json.loads(scores_path.read_bytes())
    public_keys = {"split", "tolerance", *TASKS[scores["task"]].default_protocols}
    return {
        key: _round_numbers(value)
        for key, value in scores.items()
        if key in public_keys or key == "images" or isinstance(value, float)
    }


def _round_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_numbers(item) for key, item in value.items()}
    return round(value, 4) if isinstance(value, float) else value


def _format_code_block(fields: Mapping[str, Any]) -> str:
    """Return an indented code block, in which users' text cannot act as Markdown or HTML."""
    return textwrap.indent(dump_yaml(fields), "    ")


def _append_checksum(text: bytes) -> bytes:
    return b"%b%b%08x -->\n" % (text, _CHECKSUM_PREFIX, zlib.crc32(text))
