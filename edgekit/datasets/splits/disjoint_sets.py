"""A union-find structure. SciPy has one, but importing its module costs a quarter of a second."""

from collections.abc import Iterable


class DisjointSets:
    """A partition of the indices 0 to `size` - 1, in which each of `pairs` is merged."""

    def __init__(self, size: int, pairs: Iterable[tuple[int, int]] = ()) -> None:
        self._parents = list(range(size))
        for first, second in pairs:
            self.merge(first, second)

    def find_root(self, index: int) -> int:
        """Return the smallest index in the set that contains `index`."""
        parents = self._parents
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    def merge(self, first: int, second: int) -> None:
        """Merge the sets that contain `first` and `second`."""
        smaller, larger = sorted((self.find_root(first), self.find_root(second)))
        self._parents[larger] = smaller
