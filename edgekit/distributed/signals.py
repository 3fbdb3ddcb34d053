"""Signal handling: a clean exit on SIGTERM and SIGINT, and when the parent process exits."""

import os
import signal
import threading
import time
from functools import cache
from typing import Any, Self

PARENT_PID_VARIABLE = "EDGEKIT_PARENT_PID"
"""Set by edgekit in the environment of the ranks and sweep runs that it starts."""


class SignalExit(SystemExit):
    """An exit that a signal requested. The status is 128 plus the signal number, as in a shell."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)


class SignalHandler:
    """A context manager that turns SIGTERM and SIGINT into `SignalExit`, at once or deferred.

    Attributes:
        received_signal: The number of the first signal, or None.
    """

    def __init__(self) -> None:
        self.received_signal: int | None = None
        self._received_time = 0.0
        self._is_deferring = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGTERM, signal.SIGINT:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer_exit(self) -> None:
        """Only record signals from now on, because there is unsaved state."""
        self._is_deferring = True

    def allow_exit(self) -> None:
        """Raise `SignalExit` for a recorded signal now, or else when the next one arrives."""
        self._is_deferring = False
        if self.received_signal:
            raise SignalExit(self.received_signal)

    def _handle_signal(self, number: int, _: Any) -> None:
        if self.received_signal is None:
            self.received_signal, self._received_time = number, time.monotonic()
            if not self._is_deferring:
                raise SignalExit(number)
        # Within a second, another SIGINT is a launcher forwarding the first Ctrl-C.
        elif number == signal.SIGINT and time.monotonic() - self._received_time > 1:
            raise KeyboardInterrupt


@cache
def get_launcher_pid() -> int | None:
    """Return the id of the edgekit process that started this one, or None."""
    pid = os.environ.pop(PARENT_PID_VARIABLE, None)  # Subprocesses must not inherit it.
    return int(pid) if pid else None


def is_orphaned() -> bool:
    """Return whether an edgekit process started this one and has exited, on POSIX only."""
    return os.name == "posix" and get_launcher_pid() not in (None, os.getppid())


def signal_when_orphaned(signal_number: int) -> None:
    """Send `signal_number` to this process when the edgekit process that started it exits."""

    def monitor_parent() -> None:
        while not is_orphaned():
            time.sleep(0.25)
        os.kill(os.getpid(), signal_number)

    if get_launcher_pid():
        threading.Thread(target=monitor_parent, daemon=True).start()
