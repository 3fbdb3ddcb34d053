"""Reading of NumPy `.npy` files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError


def read_npy(path: Path) -> NDArray:
    """Memory-map a `.npy` file read-only, so that its shape can be checked before it is loaded.

    Raises:
        EdgekitError: The file is unreadable or corrupt, or holds pickled objects, which are never
            loaded.
    """
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise EdgekitError(f"Cannot read {path} as a NumPy array: {error}.") from None
