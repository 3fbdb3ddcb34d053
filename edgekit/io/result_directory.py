"""An output directory whose files form one result, which is replaced as a whole."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from edgekit.io.files import check_writable
from edgekit.io.ownership import check_replaceable, remove_owned_files, write_owned_files


@dataclass(frozen=True)
class ResultDirectory:
    """The files of one result, protected by `edgekit.io.ownership`.

    Attributes:
        path: The directory, which need not exist.
        names: The names of all files that such a result may have.
        overwrite: Also replace files that edgekit does not own.
    """

    path: Path
    names: Collection[str]
    overwrite: bool = False

    def check(self) -> None:
        """Raise EdgekitError if the directory is not writable, or a user's file would be lost."""
        check_writable(self.path)
        check_replaceable((self.path / name for name in self.names), self.overwrite)

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Write `files`, given by name, and delete the remaining files of the previous result.

        Raises:
            EdgekitError: If `check` does. Nothing is written then.
        """
        self.check()
        contents = {
            self.path / name: data.encode(errors="replace") if isinstance(data, str) else data
            for name, data in files.items()
        }
        write_owned_files(contents, self.overwrite)
        remove_owned_files(self.path / name for name in self.names if name not in files)
