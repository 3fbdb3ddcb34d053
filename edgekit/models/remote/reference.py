"""The syntax of `hf://` and `wandb://` references."""

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from edgekit.errors import EdgekitError

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://|(hf|wandb):/")  # `Path` collapses two slashes.
_NAME = r"\w[\w.-]*"
_FILE_AND_ALIAS = r"(?:/(?P<file>[^#\\]+?))?/?(?:#(?P<alias>[^#]+))?"


class _Syntax(NamedTuple):
    pattern: str
    usage: str
    separator: str
    default_revision: str
    immutable_revision: str


_SYNTAXES = {
    "hf": _Syntax(
        rf"(?P<repository>{_NAME}/{_NAME})(?:@(?P<revision>refs/pr/\d+|[^/#]+))?",
        "hf://OWNER/NAME[@REVISION][/FILE]",
        "@",
        "main",
        "[0-9a-f]{40}",
    ),
    "wandb": _Syntax(
        rf"(?P<repository>{_NAME}/[^/:#]+/{_NAME})(?::(?P<revision>[^/#:]+))?",
        "wandb://ENTITY/PROJECT/ARTIFACT[:ALIAS][/FILE]",
        ":",
        "latest",
        r"v\d+",
    ),
}


def is_reference(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` starts with a URL scheme, supported or not."""
    return _SCHEME.match(os.fspath(name)) is not None


@dataclass(frozen=True)
class Reference:
    """A model in a remote repository.

    Attributes:
        scheme: "hf" or "wandb".
        repository: "OWNER/NAME", or "ENTITY/PROJECT/ARTIFACT".
        revision: A branch, tag, commit, alias or version.
        file: The path in the repository, or None for its model file.
        alias: The moving revision from which `revision` was resolved. It is written after `#`.

    >>> reference = Reference.parse("wandb://lab/edges/model:best")
    >>> str(reference.pin("v3"))
    'wandb://lab/edges/model:v3#best'
    >>> reference.pin("v3").unpin() == reference
    True
    """

    scheme: str
    repository: str
    revision: str
    file: str | None = None
    alias: str | None = None

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> Self:
        """Parse a reference. An omitted revision is the service's default one.

        Raises:
            EdgekitError: If the scheme is unsupported, or the rest does not follow its syntax.
        """
        text = os.fspath(name)
        scheme, _, location = text.partition(":/")
        if not (syntax := _SYNTAXES.get(scheme)):
            usages = " and ".join(syntax.usage for syntax in _SYNTAXES.values())
            raise EdgekitError(f"{text} has an unsupported scheme. Remote models are {usages}.")
        match = re.fullmatch(syntax.pattern + _FILE_AND_ALIAS, location.removeprefix("/"))
        if not match or {"", ".", ".."} & set((match["file"] or "file").split("/")):
            raise EdgekitError(f"{text} does not have the form {syntax.usage}.")
        revision = unquote(match["revision"] or syntax.default_revision)
        alias = match["alias"] and unquote(match["alias"])
        return cls(scheme, match["repository"], revision, match["file"], alias)

    def __str__(self) -> str:
        revision = _SYNTAXES[self.scheme].separator + quote(self.revision, safe="")
        file = f"/{self.file}" if self.file else ""
        alias = f"#{quote(self.alias, safe='')}" if self.alias else ""
        return f"{self.scheme}://{self.repository}{revision}{file}{alias}"

    @property
    def is_pinned(self) -> bool:
        """Whether `revision` always names the same content."""
        return re.fullmatch(_SYNTAXES[self.scheme].immutable_revision, self.revision) is not None

    def pin(self, revision: str) -> Self:
        """Return the reference to the immutable `revision` that this one resolved to."""
        return self if self.is_pinned else replace(self, revision=revision, alias=self.revision)

    def unpin(self) -> Self:
        """Invert `pin`."""
        return replace(self, revision=self.alias, alias=None) if self.alias else self
