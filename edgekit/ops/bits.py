"""Bit scanning and population counts on 64-bit words."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from edgekit.ops.jit import leaf_kernel

Words = NDArray[np.uint64]


@leaf_kernel
def find_lowest_bit(word: np.uint64) -> int:
    """Return the index, from 0 to 63, of the lowest set bit of a nonzero `word`."""
    return np.int64(trailing_zeros(word))  # type: ignore[call-arg,return-value]


@leaf_kernel
def count_bits(words: Words) -> int:
    """Return the total number of set bits in the one-dimensional array `words`."""
    count = 0
    for word in words:
        while word:  # LLVM compiles this loop to one popcount instruction.
            word &= word - np.uint64(1)
            count += 1
    return count
