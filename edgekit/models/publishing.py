"""Publishing a model: a copy without private data, and a generated model card."""

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.io.files import check_writable
from edgekit.io.ownership import write_owned_files
from edgekit.models.card import format_model_card, is_generated_card, read_run_scores
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.file_names import CARD_FILE, MODEL_FILE
from edgekit.models.remote.reference import Reference, is_reference
from edgekit.models.sources import ModelSource, resolve_model


def publish_model(
    source: ModelSource, target: ModelSource, public: bool = False, overwrite: bool = False
) -> str:
    """Write a model without its private data, and its card, to a directory or to the Hub.

    Args:
        source: The model.
        target: A directory or `hf://OWNER/NAME`, which is created if necessary.
        public: Whether anyone may read the repository. An existing one must have that visibility.
        overwrite: Also replace files that edgekit did not write, or that were changed.

    Returns:
        The directory, or the reference to the new commit.

    Raises:
        EdgekitError: If `target` is invalid or not writable, or a user's file would be replaced.
    """
    if is_reference(target):
        return _publish_to_hub(source, _parse_repository(target), public, overwrite)
    if public:
        raise EdgekitError(f"--public needs hf://OWNER/NAME, but {target} is a directory.")
    check_writable(directory := expand_path(target))
    files = {directory / name: data for name, data in _render_files(source, MODEL_FILE).items()}
    write_owned_files(files, overwrite, advice="Choose another directory, or pass --overwrite")
    return str(directory)


def _publish_to_hub(source: ModelSource, repository: str, public: bool, overwrite: bool) -> str:
    with explain_missing_packages():
        from edgekit.models.remote.huggingface import upload_files

    files = _render_files(source, f"hf://{repository}")
    commit = upload_files(
        repository, files, public, may_replace=lambda card: overwrite or is_generated_card(card)
    )
    return f"hf://{repository}@{commit}"


def _parse_repository(target: ModelSource) -> str:
    reference = Reference.parse(target)
    if reference != Reference("hf", reference.repository, "main"):
        raise EdgekitError(
            f"Cannot push to {target}. The target is a directory, or hf://OWNER/NAME without a "
            "revision or a file. A run uploads its model to W&B with `wandb.log_model=true`."
        )
    return reference.repository


def _render_files(source: ModelSource, published_source: str) -> dict[str, bytes]:
    path = resolve_model(source)
    checkpoint = Checkpoint.open(path).without_private_data()
    card = format_model_card(checkpoint, published_source, read_run_scores(path))
    return {MODEL_FILE: checkpoint.to_bytes(), CARD_FILE: card}
