"""Streams of images: buffering them, grouping them into batches, and restoring their order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial

from edgekit._utils.cores import count_usable_cores
from edgekit._utils.parallel import map_in_threads

_MAX_LOOKAHEAD_BATCHES = 4
_MAX_BUFFERED_PIXELS = 40_000_000
_MIN_IO_THREADS = 4


def group_into_batches[Item](
    items: Iterable[Item],
    get_key: Callable[[Item], Hashable],
    compute_cost: Callable[[Item], float],
    budget: int,
) -> Iterator[dict[int, Item]]:
    """Group the items that have equal keys.

    Args:
        items: The stream, which may be infinite.
        get_key: Returns what the items of a batch must share.
        compute_cost: Returns an item's cost.
        budget: The cost of a full batch. A more expensive item is a batch by itself.

    Yields:
        Each batch, as a dict from the index in the stream to the item.
    """
    pending: dict[Hashable, dict[int, Item]] = defaultdict(dict)
    cost_since_flush = 0.0
    for index, item in enumerate(items):
        key, cost = get_key(item), compute_cost(item)
        pending[key][index] = item
        if (len(pending[key]) + 1) * cost > budget:
            yield pending.pop(key)
        cost_since_flush += cost
        # Flush incomplete batches, so that a rare size does not block the results after it.
        if cost_since_flush > _MAX_LOOKAHEAD_BATCHES * budget:
            yield from pending.values()
            pending.clear()
            cost_since_flush = 0
    yield from pending.values()


def restore_order[Result](batches: Iterable[dict[int, Result]]) -> Iterator[Result]:
    """Yield the results of indices 0, 1, 2 and so on, each as soon as it is available."""
    available: dict[int, Result] = {}
    index = 0
    for batch in batches:
        available |= batch
        del batch  # Otherwise a large map would stay in memory while the next is computed.
        while index in available:
            yield available.pop(index)
            index += 1


def create_io_map(max_image_pixels: int) -> Callable[[Callable, Iterable], Iterator]:
    """Return a threaded `map` whose buffered images stay within `_MAX_BUFFERED_PIXELS`."""
    max_threads = _MAX_BUFFERED_PIXELS // (3 * max_image_pixels + 1)
    thread_count = min(max(count_usable_cores(), _MIN_IO_THREADS), max_threads)
    return partial(map_in_threads, workers=thread_count) if thread_count else map
