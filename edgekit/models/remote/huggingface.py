"""Downloading from and uploading to the Hugging Face Hub, through its client and its cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, HfApi, constants, errors, hf_hub_download

from edgekit.errors import EdgekitError
from edgekit.io.hub_files import cap_timeouts
from edgekit.models.file_names import CARD_FILE, MODEL_FILE
from edgekit.models.remote.reference import Reference

_LOGIN_ADVICE = "run `hf auth login`, or set HF_TOKEN"


def download_model(reference: Reference) -> tuple[Path, str]:
    """Return the cached file of `reference` and its commit hash, after downloading it if needed.

    A branch or a tag is looked up on the Hub, or in the cache if the Hub is unreachable.

    Raises:
        EdgekitError: If the file is neither available nor cached.
    """
    file = reference.file or MODEL_FILE
    with _explain_errors(f"Cannot download {reference}"):
        try:
            path = _download_file(reference.repository, file, reference.revision)
        except errors.LocalEntryNotFoundError as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise EdgekitError(
                f"{reference} is not cached, and {constants.ENDPOINT} is unreachable{cause}. Load "
                "it once with a network connection, and without HF_HUB_OFFLINE."
            ) from None
        except errors.EntryNotFoundError:
            raise EdgekitError(
                f"{reference} does not exist: the repository has no file {file}. Name the model's "
                f"file, as in hf://{reference.repository}/best.ckpt."
            ) from None
    return path, path.parents[len(PurePosixPath(file).parts) - 1].name  # snapshots/COMMIT/FILE


def upload_files(
    repository: str,
    contents: Mapping[str, bytes],
    public: bool,
    may_replace: Callable[[bytes], bool],
) -> str:
    """Commit files to a model repository, which is created if it does not exist.

    Args:
        repository: "OWNER/NAME".
        contents: The content of each file, by its name.
        public: The visibility of a new repository. An existing one must already have it.
        may_replace: Takes the existing model card, or no bytes if there is none. It is called if
            the repository already has one of the files.

    Returns:
        The commit hash.

    Raises:
        EdgekitError: If the visibility differs, `may_replace` returns False, or the Hub refuses.
    """
    api, parent_commit = HfApi(), None
    with _explain_errors(f"Cannot push to hf://{repository}"):
        try:
            api.create_repo(repository, private=not public)
        except errors.HfHubHTTPError as error:
            # A token may be allowed to write to a repository, but not to create one.
            if error.response.status_code != 409 and not api.repo_exists(repository):
                raise
            parent_commit = _check_repository(api, repository, set(contents), public, may_replace)
        operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
        commit = api.create_commit(
            repository, operations, commit_message="Upload the model", parent_commit=parent_commit
        )
    return commit.oid


def _check_repository(
    api: HfApi, repository: str, files: set[str], public: bool, may_replace: Callable[[bytes], bool]
) -> str | None:
    """Return the latest commit of an existing repository, if `files` may be committed to it."""
    info = api.model_info(repository)
    if not (info.private or public):
        raise EdgekitError(
            f"hf://{repository} is public, so anyone could download the model. Pass --public to "
            "confirm that, or push to another repository."
        )
    if info.private and public:
        raise EdgekitError(
            f"hf://{repository} is private, and making it public would also expose its history. "
            "Omit --public, or first change the visibility in the repository's settings."
        )
    if existing_files := files & {sibling.rfilename for sibling in info.siblings or ()}:
        has_card = CARD_FILE in existing_files
        card = _download_file(repository, CARD_FILE, info.sha).read_bytes() if has_card else b""
        if not may_replace(card):
            raise EdgekitError(
                f"hf://{repository} has {' and '.join(sorted(existing_files))}, but no unedited "
                "card from `edgekit push`. Push to another repository, or pass --overwrite."
            )
    return info.sha


def _download_file(repository: str, file: str, revision: str | None) -> Path:
    return Path(hf_hub_download(repository, file, revision=revision))


@contextmanager
def _explain_errors(action: str) -> Iterator[None]:
    """Convert the client's errors to an `EdgekitError` whose message starts with `action`."""
    try:
        with cap_timeouts():
            yield
    except EdgekitError:
        raise
    except Exception as error:  # The Hub and its HTTP client share no exception base class.
        raise EdgekitError(f"{action}: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Request access on its page, and {_LOGIN_ADVICE}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the repository does not exist, or is private. To log in, {_LOGIN_ADVICE}."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return f"the token is missing, or lacks the permission. To change it, {_LOGIN_ADVICE}."
    return f"{type(error).__name__}: {error}"
