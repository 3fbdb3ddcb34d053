"""The files of a pretrained model, at a pinned revision on the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from edgekit.errors import EdgekitError

logger = logging.getLogger(__name__)

_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


@contextmanager
def cap_timeouts() -> Iterator[None]:
    """Limit the Hub client's timeouts to one week inside the context, and then restore them.

    Users of a mirror set timeouts of decades to mean "no limit". httpcore2 2.19 passes the value
    to `poll`, which overflows above 24 days.
    """
    etag_timeout = constants.HF_HUB_ETAG_TIMEOUT
    download_timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(etag_timeout, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(download_timeout, _MAX_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = etag_timeout
        constants.HF_HUB_DOWNLOAD_TIMEOUT = download_timeout


@dataclass(frozen=True)
class HubFiles:
    """The files of a frozen model, which are downloaded on first use.

    Attributes:
        repository: The repository on the Hub, as "owner/name".
        revision: The pinned commit hash.
        directory: A local directory with a copy of `files`, to use instead of the Hub.
        files: The names of the files that the model needs.
    """

    repository: str
    revision: str
    directory: Path | None = None

    files: ClassVar[tuple[str, ...]] = ("model.safetensors",)

    def fetch(self) -> Path:
        """Return the directory that contains `files`, and download those that are not cached.

        Raises:
            EdgekitError: If a file is missing from `directory`, or cannot be downloaded.
        """
        if self.directory is not None:
            if not all((self.directory / name).is_file() for name in self.files):
                raise self.make_error(f"is not in {self.directory}")
            return self.directory
        for name in self.files:
            path = try_to_load_from_cache(self.repository, name, revision=self.revision)
            if not isinstance(path, str):
                path = self._download_file(name)
        return Path(str(path)).parent

    def _download_file(self, name: str) -> str:
        logger.info("Downloading %s from %s to the Hugging Face cache.", name, self.repository)
        try:
            with cap_timeouts():
                return hf_hub_download(self.repository, name, revision=self.revision)
        except Exception as error:  # The Hub and its HTTP client share no exception base class.
            raise self.make_error(f"could not be downloaded ({type(error).__name__})") from error

    def make_error(self, cause: str) -> EdgekitError:
        """Create the error for a `cause` such as "cannot be read", with the ways to fix it."""
        files = " ".join(self.files)
        return EdgekitError(
            f"The frozen model {self.repository} {cause}. Download it with `hf download "
            f"{self.repository} {files} --revision {self.revision}`, or set `detector.weights` to "
            f"a directory that contains {files}."
        )
