"""The ranks of one job: launching them, and reporting the first failure once, on rank 0.

A rank that fails leaves the others blocked in a collective, where they fail with errors that hide
the cause. So it first publishes its error in the rendezvous store, which a thread of each rank
polls. Rank 0 then raises the first published error, and the other ranks exit without a message.
"""

import _thread
import itertools
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, Self

from torch import distributed
from torch.distributed.elastic.multiprocessing import PContext

from edgekit._utils.console import print_error
from edgekit.distributed import cluster
from edgekit.distributed.launcher import convert_worker_failure, launch_workers
from edgekit.distributed.signals import (
    SignalExit,
    SignalHandler,
    get_launcher_pid,
    is_orphaned,
    signal_when_orphaned,
)
from edgekit.errors import EdgekitError

POLL_INTERVAL_SECONDS = 0.2
RENDEZVOUS_TIMEOUT_SECONDS = 600
INTERRUPT_TIMEOUT_SECONDS = 2
EXIT_TIMEOUT_SECONDS = 10

_CALL_INDEX_VARIABLE = "EDGEKIT_CALL_INDEX"
_call_indices = itertools.count()
# Under an external launcher, consecutive groups share the store's server, so it must stay open.
_persistent_stores: list[distributed.Store | None] = []


class _StoreClosedError(EdgekitError):
    """Rank 0, which hosts the store, has exited, so rank 1 prints this error."""


def run_on_ranks[Result](function: Callable[["RankGroup"], Result], device_count: int) -> Result:
    """Call `function` on each rank, and return the result of this process's call.

    Args:
        function: Takes the `RankGroup`. It is serialized with cloudpickle.
        device_count: The number of ranks on this node, of which this process becomes rank 0. It is
            ignored under torchrun or srun, whose processes are the ranks.

    Raises:
        EdgekitError: On rank 0, the first failure of another rank. The other ranks exit.
    """
    with SignalHandler() as signals, RankGroup(signals) as group:
        if not cluster.get_launched_world_size():
            group.launch(partial(run_on_ranks, function, device_count), device_count)
        return function(group)


class RankGroup:
    """A context manager that every rank holds for the duration of a job.

    Workers that `launch` started exit when they leave the context.

    Args:
        signals: The active handler, through which a failure interrupts the main thread.
    """

    def __init__(self, signals: SignalHandler) -> None:
        self.signals = signals
        self._call_index = int(os.environ.get(_CALL_INDEX_VARIABLE, next(_call_indices)))
        self._store: distributed.Store | None = None
        self._workers: PContext | None = None
        self._cleanup = ExitStack()
        self._gloo_group: Any = None
        self._owns_process_group = False
        self._barrier_indices = itertools.count()
        self._failure: BaseException | None = None
        self._monitor = threading.Thread(target=self._monitor_failures, daemon=True)
        self._stop_event = threading.Event()

    @property
    def rank(self) -> int:
        return cluster.get_rank()

    @property
    def local_rank(self) -> int:
        return cluster.get_local_rank()

    @property
    def world_size(self) -> int:
        return cluster.get_launched_world_size() or 1

    def __enter__(self) -> Self:
        cluster.export_scheduler_variables()
        signal_when_orphaned(signal.SIGKILL if self.rank and os.name == "posix" else signal.SIGTERM)
        if self.world_size > 1:
            self._owns_process_group = self._is_worker
            self._connect()
            _persistent_stores.append(self._store)
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        is_worker = self._is_worker
        with self._cleanup:
            if error is None:
                try:
                    self.disconnect()
                except BaseException as disconnect_error:
                    self._raise_first_failure(disconnect_error)
            elif self._store:
                self._raise_first_failure(error)
        if is_worker and error is None:
            raise SystemExit(0)

    def launch(
        self,
        function: Callable[[], Any],
        device_count: int,
        node_count: int = 1,
        rerun_script: bool = False,
    ) -> None:
        """Start the other ranks of this node, unless a launcher has started them.

        Args:
            function: Repeats the caller's call in a worker, and so enters a `RankGroup` there.
            device_count: The number of ranks on each node.
            node_count: The number of nodes.
            rerun_script: Let workers run the main script instead of `function`. This applies only
                to a script's first job, since a worker would repeat the earlier ones.

        Raises:
            EdgekitError: If a launcher started a different number of ranks.
        """
        if launched_count := cluster.get_launched_world_size():
            if launched_count != device_count * node_count:
                raise EdgekitError(
                    f"{launched_count} processes were launched, but `trainer.devices` times "
                    f"`trainer.num_nodes` is {device_count * node_count}. Launch one process for "
                    "each device, and let each see all GPUs of its node."
                )
            return
        variables, *worker_variables = cluster.build_local_environments(device_count, node_count)
        if not variables:
            return
        self._cleanup.callback(_set_variables, {name: os.environ.get(name) for name in variables})
        _set_variables(variables | {_CALL_INDEX_VARIABLE: str(self._call_index)})
        self._cleanup.callback(os.environ.pop, _CALL_INDEX_VARIABLE)
        self._owns_process_group = True
        self._cleanup.callback(self._destroy_process_group)
        if worker_variables:
            rerun_script = rerun_script and self._call_index == 0
            workers = launch_workers(worker_variables, function, rerun_script)
            self._workers = self._cleanup.enter_context(workers)
        self._connect()

    def barrier(self) -> None:
        """Wait for all ranks. Unlike a collective, this has no timeout and can be interrupted."""
        if self._store:
            self._wait_for_ranks(f"barrier/{next(self._barrier_indices)}", float("inf"))

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the picklable `value` of each rank, in rank order. Every rank must call this."""
        if not self._store:
            return [value]
        self.barrier()
        if not distributed.is_initialized():
            store = distributed.PrefixStore("gloo", self._store)
            distributed.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.world_size
            )
            self._owns_process_group = True
        self._gloo_group = self._gloo_group or distributed.new_group(backend="gloo")
        values = [value] * self.world_size
        distributed.all_gather_object(values, value, self._gloo_group)
        return values

    def broadcast[Value](self, value: Value) -> Value:
        """Return the picklable `value` of rank 0. Every rank must call this."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def raise_if_failed(self) -> None:
        """Raise the first failure of any rank, if there is one.

        Call this before saving state: after a failure, collectives may return unreduced values.
        """
        if failure := self._failure or self._read_failure():
            raise failure

    def disconnect(self) -> None:
        """Wait for all ranks to finish their shared work. Later failures stay local to a rank."""
        if not self._store:
            return
        self.barrier()
        self._stop_monitor()
        self._store.add("disconnected", 1)
        if self.rank == 0:  # It hosts the store, which the others may still be polling.
            self._wait_for_disconnects()
        self._store = None
        self._destroy_process_group()
        if self._workers:
            self._cleanup.callback(self._workers.wait, EXIT_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS)

    @property
    def _is_worker(self) -> bool:
        return bool(self.rank and get_launcher_pid())

    def _connect(self) -> None:
        """Open the store and start the monitor. The first barrier waits for the other ranks."""
        timeout = timedelta(seconds=RENDEZVOUS_TIMEOUT_SECONDS)
        # With a world size of 1, torch does not block until all ranks connect.
        store = next(distributed.rendezvous("env://", self.rank, 1, timeout=timeout))[0]
        restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._store = distributed.PrefixStore(f"edgekit/{restart_count}/{self._call_index}", store)
        try:
            self._monitor.start()
            if not self._wait_for_ranks("connected", RENDEZVOUS_TIMEOUT_SECONDS):
                raise EdgekitError(
                    f"Only {self._store.add('connected', 0)} of {self.world_size} ranks connected "
                    f"to {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']} within "
                    f"{RENDEZVOUS_TIMEOUT_SECONDS} s. Check that every node runs the command."
                )
        except BaseException as error:
            self._raise_first_failure(error)

    def _wait_for_ranks(self, key: str, timeout: float) -> bool:
        store = self._store
        assert store
        store.add(key, 1)
        is_complete = _wait_until(
            lambda: self._failure or store.add(key, 0) >= self.world_size, timeout
        )
        self.raise_if_failed()
        return is_complete

    def _wait_for_disconnects(self) -> bool:
        store = self._store
        assert store
        with suppress(distributed.DistError):
            return _wait_until(
                lambda: (
                    self._poll_workers()
                    or store.add("disconnected", 0) >= store.add("connected", 0)
                ),
                EXIT_TIMEOUT_SECONDS,
            )
        return False

    def _monitor_failures(self) -> None:
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            if failure := self._poll_workers() or self._read_failure():
                self._failure = self._publish_failure(failure)  # Set before the abort below.
                _thread.interrupt_main(signal.SIGTERM)
                if self.rank == 0:
                    self._abort_collectives()
                elif not self._stop_event.wait(INTERRUPT_TIMEOUT_SECONDS):
                    self._exit_process(self._failure)
                return

    def _stop_monitor(self) -> None:
        self._stop_event.set()
        if self._monitor.is_alive():
            self._monitor.join()

    def _abort_collectives(self) -> None:
        """Unblock the main thread. With gloo, the other ranks' exit is enough."""
        if distributed.is_initialized() and distributed.get_backend() == "nccl":
            assert distributed.group.WORLD
            distributed.group.WORLD.abort()

    def _poll_workers(self) -> BaseException | None:
        """Return the failure of a worker that crashed. Those that report an error exit with 0."""
        if self._workers and (result := self._workers.wait(0)) and result.is_failed():
            index, failure = next(iter(result.failures.items()))
            return convert_worker_failure(failure, self.rank + 1 + index)
        return None

    def _read_failure(self) -> BaseException | None:
        if not self._store:
            return None
        with suppress(distributed.DistError):
            if not is_orphaned():  # Querying a closed store prints a C++ stack trace.
                has_failed = self._store.check(["failure"])
                return _deserialize_error(self._store.get("failure")) if has_failed else None
        return _StoreClosedError("Rank 0 exited without an error message. See the launcher's log.")

    def _publish_failure(self, error: BaseException) -> BaseException:
        """Publish `error` unless a rank has published one, and return the first."""
        if self._store and not is_orphaned():
            with suppress(distributed.DistError):
                payload = _serialize_error(error, self.rank)
                if self._store.compare_set("failure", "", payload).decode() == payload:
                    return error
        return self._read_failure() or error

    def _raise_first_failure(self, error: BaseException) -> NoReturn:
        self.signals.defer_exit()
        failure = self._publish_failure(error)
        if self.rank:
            self._stop_event.set()
            self._exit_process(failure)
        self._stop_monitor()
        self._abort_collectives()
        assert self._store
        with suppress(distributed.DistError):
            self._store.add("disconnected", 1)
        if not self._wait_for_disconnects() and not isinstance(failure, EdgekitError | SystemExit):
            failure = EdgekitError(
                "A rank exited without an error message, possibly from an out-of-memory kill. See "
                f"the launcher's log. Rank 0 then failed with {type(failure).__name__}: {failure}"
            )
        failure = self._poll_workers() or failure
        self._store = None
        if cluster.is_srun_task():
            time.sleep(1)  # srun would kill a task that is still exiting, and report that status.
        raise failure from (failure.__cause__ if failure is error else None)

    def _exit_process(self, failure: BaseException) -> NoReturn:
        """End a rank other than 0, whose main thread may be blocked in a collective."""
        if isinstance(failure, _StoreClosedError) and self.rank == 1 and not self._is_worker:
            print_error(failure)
        with suppress(distributed.DistError):
            if self._store and not is_orphaned():
                self._store.add("disconnected", 1)
        sys.stdout.flush()
        sys.stderr.flush()
        # After a nonzero status, srun would kill rank 0 before it reports the failure. A job is
        # also requeued only if its status is that of rank 0.
        if self._is_worker or cluster.is_srun_task():
            os._exit(0)
        os._exit(128 + failure.signal if isinstance(failure, SignalExit) else 2)

    def _destroy_process_group(self) -> None:
        if self._owns_process_group and distributed.is_initialized():
            distributed.destroy_process_group()


def _wait_until(condition: Callable[[], object], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS / 4)
    return is_met


def _set_variables(variables: dict[str, str | None] | dict[str, str]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _serialize_error(error: BaseException, rank: int) -> str:
    if isinstance(error, SignalExit):
        return json.dumps(error.signal)
    if isinstance(error, EdgekitError | OSError):
        return json.dumps(str(error))
    return json.dumps(f"Rank {rank} failed.\n{''.join(traceback.format_exception(error))}")


def _deserialize_error(payload: bytes) -> BaseException:
    cause = json.loads(payload)
    return SignalExit(cause) if isinstance(cause, int) else EdgekitError(cause)
