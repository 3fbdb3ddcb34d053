"""Thread pools for work that releases the GIL, such as kernels and image codecs."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice

from edgekit._utils.cores import count_usable_cores, limit_to_cpu_quota

_STOP_FLAG: ContextVar[bytearray] = ContextVar("stop_flag")
# A strong reference from its own threads would keep a pool from being garbage-collected.
_CURRENT_POOL: ContextVar[weakref.ref[ThreadPoolExecutor] | None] = ContextVar("pool", default=None)


class CancelableThreadPool(ThreadPoolExecutor):
    """A pool of `workers` threads whose running tasks can be canceled through `get_stop_flag`."""

    def __init__(self, workers: int) -> None:
        self._stop_flag = bytearray(1)
        initializer = partial(_initialize_worker, self._stop_flag, weakref.ref(self))
        super().__init__(workers, initializer=initializer)

    def cancel(self) -> None:
        """Set the stop flag, drop the queued tasks and wait for the running ones."""
        self._stop_flag[0] = 1
        self.shutdown(cancel_futures=True)


def _initialize_worker(stop_flag: bytearray, pool: weakref.ref[ThreadPoolExecutor]) -> None:
    _STOP_FLAG.set(stop_flag)
    _CURRENT_POOL.set(pool)


def map_with_idle_workers[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to `items` in this thread and in any idle threads of its pool.

    A few large tasks thus use the whole pool, without exceeding its number of threads. Outside a
    `CancelableThreadPool`, this is a plain loop.

    Returns:
        The results, in the order of `items`.
    """
    tasks = [partial(function, item) for item in items]

    def run_task(index: int) -> Result:
        return tasks[index]()

    futures: dict[int, Future[Result]] = {}
    if (reference := _CURRENT_POOL.get()) and (pool := reference()):
        with suppress(RuntimeError):  # The pool is shutting down.
            for index in range(len(tasks) - 1, 0, -1):
                futures[index] = pool.submit(run_task, index)
    try:
        # Only a running task cannot be canceled, so waiting for the others cannot deadlock.
        results = {
            index: run_task(index)
            for index in range(len(tasks))
            if index not in futures or futures[index].cancel()
        }
        return [
            results[index] if index in results else futures[index].result()
            for index in range(len(tasks))
        ]
    finally:
        tasks.clear()  # Canceled tasks stay in the pool's queue, and must not keep their inputs.


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    At most `2 * workers + 1` items are pending, which bounds memory. If the caller is interrupted,
    tasks that poll `get_stop_flag` end immediately.

    Args:
        function: The function to apply.
        items: Its arguments. They are consumed lazily.
        workers: The number of threads. The default is the number of usable cores.
    """
    workers = workers or count_usable_cores()
    pending: deque[Future[Result]] = deque()
    pool = CancelableThreadPool(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.cancel()


@contextmanager
def get_stop_flag() -> Iterator[bytearray]:
    """Yield one byte that becomes 1 when the current thread's pool is canceled.

    Raises:
        CancelledError: On exit, if the flag is set, because the block's result may be incomplete.
    """
    stop_flag = _STOP_FLAG.get(bytearray(1))
    yield stop_flag
    if stop_flag[0]:
        raise CancelledError


def count_compute_threads() -> int:
    """Return the number of threads for a network: torch's setting, or else `OMP_NUM_THREADS`."""
    if torch := sys.modules.get("torch"):
        return limit_to_cpu_quota(torch.get_num_threads())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(limit) or 1, count_usable_cores()) if limit.isdecimal() else count_usable_cores()


def map_with_thread_budget[Item, Result](
    function: Callable[[Item, int], Result], items: Iterable[Item], max_concurrency: int
) -> Iterator[Result]:
    """Process several items concurrently, and divide the compute threads among them.

    One image per core is faster than all cores on one image, which synchronize after each layer.

    Args:
        function: Called with an item and the number of threads that it may use.
        items: The items. Results are yielded in their order.
        max_concurrency: The maximum number of items in progress.
    """
    thread_count = count_compute_threads()
    concurrency = min(thread_count, max_concurrency)
    items = iter(items)
    first_items = list(islice(items, concurrency)) if concurrency > 1 else []
    workers = max(len(first_items), 1)

    def process_item(item: Item) -> Result:
        return function(item, thread_count // workers)

    if workers == 1:
        yield from map(process_item, chain(first_items, items))
        return
    torch = sys.modules.get("torch")
    try:
        yield from map_in_threads(process_item, chain(first_items, items), workers)
    finally:
        if torch:  # New threads inherit the value that any thread set last.
            torch.set_num_threads(thread_count)
