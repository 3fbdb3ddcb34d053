"""The versions of scores.json and scores.npz, and the migration of the older ones.

Format 2 added the label encoding and the `ignored_pixels` row field. Format 3 added the lists of
skipped images and of training images, and the `label_checksum` row field.
"""

import numpy as np
from numpy.lib.recfunctions import require_fields

from edgekit.scoring.scorer import Rows

FORMAT_VERSION = 3

_ADDED_ROW_FIELDS = {"ignored_pixels": 2, "label_checksum": 3}
"""The format version that introduced each field. An older row gets 0 for it."""


def migrate_scores(rows: Rows, version: int, dtype: np.dtype) -> Rows:
    """Convert stored per-image rows to the current format.

    scores.json needs no conversion, because every key that was added to it is optional.

    Args:
        rows: The `rows` array of scores.npz.
        version: The `format` in the accompanying scores.json.
        dtype: The current row dtype for the stored settings.

    Returns:
        Rows of `dtype`, or `rows` unchanged if they do not have the fields of `version`.
    """
    expected_fields = {
        name for name in dtype.names or () if _ADDED_ROW_FIELDS.get(name, 1) <= version
    }
    if set(rows.dtype.names or ()) != expected_fields:
        return rows
    if any(rows.dtype[name] != dtype[name] for name in expected_fields):
        return rows
    return require_fields(rows, dtype)
