"""Conversion of the official PiDiNet checkpoints, which store neither size nor schedule."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from edgekit.detectors.pidinet_kernels import ConvType, find_unused_weight
from edgekit.errors import EdgekitError

_INIT_BOUND = 1 / 3  # A depthwise 3 x 3 weight is initialized within this distance of zero.

# The metadata of the official files, by SHA-256 prefix. See docs/model-card.md for the thresholds.
_BSDS = {"trained_on": ("bsds500: train and val", "pascal: train"), "working_size": 393}
_NYUD = {"trained_on": ("nyudv2: train",), "working_size": 488}
_MULTICUE = {"trained_on": ("multicue: boundaries, the authors' first split",), "working_size": 960}
METADATA_BY_DIGEST: dict[str, dict[str, Any]] = {
    "aa103197": _BSDS | {"threshold": 0.51},  # table5_baseline
    "14ee1cc0": _BSDS | {"threshold": 0.51},  # table5_pidinet-l
    "3063a529": _BSDS | {"threshold": 0.53},  # table5_pidinet-small-l
    "55740e3a": _BSDS | {"threshold": 0.56},  # table5_pidinet-small
    "21b5a975": _BSDS | {"threshold": 0.54},  # table5_pidinet-tiny-l
    "e32b23ff": _BSDS | {"threshold": 0.53},  # table5_pidinet-tiny
    "80860ac2": _BSDS | {"threshold": 0.50},  # table5_pidinet
    "8ae827da": _NYUD | {"threshold": 0.27},  # table6_pidinet
    "d065884a": _MULTICUE | {"threshold": 0.31},  # table7_pidinet
}
_BLOCK_LAYER_NAMES = {"conv1": "depthwise", "conv2": "pointwise", "shortcut": "shortcut"}
_KEY_REPLACEMENTS = {
    r"init_block": "stages.0.0",
    r"dilations\.(\d)\.conv1": r"sides.\1.narrow",
    r"attentions\.(\d)\.conv1": r"sides.\1.attention.1",
    r"attentions\.(\d)\.conv2": r"sides.\1.attention.2",
    r"conv_reduces\.(\d)\.conv\.weight": r"sides.\1.score.weight",
    r"conv_reduces\.(\d)\.conv\.bias": r"sides.\1.bias",
    r"classifier": "fusion",
    **{rf"dilations\.(\d)\.conv2_{i + 1}": rf"sides.\1.dilated.{i}" for i in range(4)},
    **{
        rf"block{stage + 1}_{block + (stage > 0)}\.{source}": f"stages.{stage}.{block}.{target}"
        for stage in range(4)
        for block in range(4)
        for source, target in _BLOCK_LAYER_NAMES.items()
    },
}


def translate_official_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename and reshape the tensors that the authors' training code saves."""
    weights = {_translate_key(key): value for key, value in weights.items()}
    if "fusion.weight" in weights and weights["fusion.weight"].ndim == 4:
        weights["fusion.weight"] = weights["fusion.weight"].reshape(-1, 1, 1)
    return weights


def has_difference_convolutions(
    weights: Mapping[str, Tensor], conv_types: Sequence[ConvType]
) -> bool:
    """Return whether each stage was trained with `conv_types`, instead of plain convolutions.

    A pixel difference convolution does not use some of its weights. They have no gradient, so they
    can only decay, whereas a plain convolution trains them.

    Raises:
        EdgekitError: If the weights are consistent with both.
    """
    magnitudes = [
        weights[name].flatten(1)[:, index].abs().max()
        for stage in range(4)
        for block, conv_type in enumerate(conv_types)
        if (name := f"stages.{stage}.{block}.depthwise.weight") in weights
        and weights[name].shape[1:] == (1, 3, 3)
        and (index := find_unused_weight(conv_type)) is not None
    ]
    if max(magnitudes, default=0) < 1e-6:
        return True
    if min(magnitudes) > 1e-6 and max(magnitudes) > _INIT_BOUND:
        return False
    raise EdgekitError(
        "Cannot infer the convolution types from these PiDiNet weights. Add --schedule carv4 or "
        "--schedule baseline, to match the --config used in training."
    )


def _translate_key(key: str) -> str:
    for pattern, replacement in _KEY_REPLACEMENTS.items():
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key)
    return key
