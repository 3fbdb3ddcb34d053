"""The output files of a model with several classes: a directory for each, and their list."""

import os
from collections.abc import Iterable

from edgekit._utils.paths import expand_path
from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError
from edgekit.inference.formats import Style, encode_class_list, is_unmodified_prediction
from edgekit.inference.planning import Job, check_outputs
from edgekit.io.class_directories import CLASS_LIST_FILE, format_class_directory, read_class_list
from edgekit.io.files import write_atomically
from edgekit.io.ownership import check_replaceable


def has_class_outputs(config: ModelConfig, style: Style) -> bool:
    """Return whether each class gets its own file. An overlay or a scene holds all classes."""
    is_shared = style.is_geospatial or style.regions or (style.overlay and not style.graph)
    return config.num_classes > 1 and not is_shared


def plan_class_outputs(
    jobs: Iterable[Job],
    out: str | os.PathLike[str],
    config: ModelConfig,
    style: Style,
    overwrite: bool = False,
) -> list[Job]:
    """Give each job a file in `class_001`, `class_002` and so on, if `has_class_outputs`.

    Args:
        jobs: The result of `plan`.
        out, style, overwrite: The arguments that `plan` was given.
        config: The model's configuration.

    Returns:
        The jobs for `write_predictions`. Nothing is written.

    Raises:
        EdgekitError: If a file would be lost, or `out` holds predictions of other classes.
    """
    if not has_class_outputs(config, style):
        return list(jobs)
    root = expand_path(out)
    check_replaceable(
        [root / CLASS_LIST_FILE], overwrite, has_valid_signature=is_unmodified_prediction
    )
    if not overwrite and tuple(names := read_class_list(root)) not in ((), config.class_names):
        raise EdgekitError(
            f"{root} holds predictions of the classes {', '.join(names)}, which would be mixed "
            "with this model's. Choose another --out, or pass --overwrite."
        )
    directories = [root / format_class_directory(index) for index in range(config.num_classes)]
    class_jobs = [
        Job(job.photo, root, tuple(path / job.output.relative_to(root) for path in directories))
        for job in jobs
    ]
    check_outputs(class_jobs, overwrite)
    return class_jobs


def write_class_list(job: Job, config: ModelConfig) -> None:
    """Write the classes' names and training label values, which `edgekit eval` reads.

    Raises:
        EdgekitError: If `job` does not have an output for each class.
    """
    if len(job.class_outputs) != config.num_classes:
        raise EdgekitError(
            f"The model has {config.num_classes} classes, each of which needs a file. Pass the "
            "jobs through `edgekit.inference.class_outputs.plan_class_outputs` first."
        )
    pairs = (config.seen.encoding or {}).get("class_names", ()) if config.seen else ()
    values_by_class = {
        class_name: [value for value, name in pairs if name == class_name]
        for class_name in config.class_names
    }
    with write_atomically(job.output / CLASS_LIST_FILE) as file:
        file.write(encode_class_list(values_by_class))
