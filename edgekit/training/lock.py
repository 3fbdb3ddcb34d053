"""A lock that keeps two live runs out of one directory, on any file system.

Lustre and NFS may lack `flock`, or honor it only within a node, so this is a lease with a
heartbeat. It expires at once if its process has exited on the same host, and otherwise after
`LEASE_SECONDS` without a heartbeat.
"""

from pathlib import Path

from edgekit.errors import EdgekitError

LEASE_SECONDS = 10.0


class RunLock:
    """The lease on a run directory.

    Args:
        directory: The run directory.
        token: The token of a lease that another rank holds, for `verify`.

    Raises:
        EdgekitError: If the installed `filelock` has no leases.
    """

    def __init__(self, directory: Path, token: str | None = None) -> None:
        try:
            from filelock import SoftFileLease
        except ImportError:
            raise EdgekitError(
                "Training needs filelock 4.7 or later. Run `pip install --upgrade filelock`."
            ) from None

        self.token, self._directory = token, directory
        self._lease = SoftFileLease(
            directory / ".run.lock",
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / 10,
        )

    def acquire(self) -> None:
        """Take the lease, waiting long enough for that of a killed run to expire.

        Raises:
            EdgekitError: If a live run holds it.
        """
        try:
            self._lease.acquire(timeout=1.2 * LEASE_SECONDS)
        except TimeoutError:
            raise EdgekitError(
                f"Another run is training into {self._directory}. Stop it, or choose another --out."
            ) from None
        self.token = self._lease.token

    def verify(self) -> None:
        """Raise `EdgekitError` if another run took the lease while this one was suspended."""
        owner = self._lease.owner
        if owner is None or owner.token != self.token:
            raise EdgekitError(
                f"Another run has taken over {self._directory}, so this one stops without saving."
            )

    def release(self) -> None:
        """Release the lease, if this object holds it."""
        self._lease.release()
