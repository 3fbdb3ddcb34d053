"""The properties of each task: edges, skeletons, saliency and masks.

A new task is one entry in `TASKS`. If no existing scorer suits it, it also needs one in
`edgekit.scoring.factory.SCORERS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from edgekit.errors import EdgekitError, suggest_name

type TaskName = str


@dataclass(frozen=True)
class Task:
    """Plain data that describes how a task's labels are read and its maps are scored.

    Attributes:
        name: Its key in `TASKS`.
        is_thin: Whether the labels are lines rather than regions. Lines are matched within a
            tolerance, and support the MatchED head.
        scorer: A key of `edgekit.scoring.factory.SCORERS`.
        protocols: The scorer's options for each protocol.
        default_protocols: The first applies to the detector's raw map, and the last to the head's.
        primary_metric: The score that ranks checkpoints.
        own_label_protocols: The protocols that define labels of their own, which are not thinned.
        tolerance: The default matching radius, as a fraction of the image's diagonal.
        thresholds: The default number of thresholds on the precision-recall curve.
        values_are_widths: Whether a label's values may be object widths, and so are never votes.
        mat_variables: The variable names of its labels in .mat files.
        from_mask: The line that is derived from an object's mask.
        thins_every_label: Whether all labels are thinned. Otherwise only thick ones are.
        is_boundary: Whether its lines, or its regions' outlines, lie on intensity edges.
        encloses_regions: Whether its maps can be read as the boundaries of closed regions.
        threshold: The binarization threshold of a model that stores none.
        has_fixed_threshold: Whether maps are scored at one threshold that is set in advance,
            instead of at the best threshold for the scored images.
        loss: The registered name of the default loss, if the task has one for all detectors.
        threshold_protocols: For each default protocol, the task and protocol that select a model's
            threshold instead. A scorer that rescales each map finds thresholds that do not apply
            to the original maps.
        longest_side: For a task that needs the whole image as context, the size in pixels to
            which larger images are downscaled instead of tiled.
    """

    name: TaskName
    is_thin: bool
    scorer: str
    protocols: Mapping[str, Mapping[str, Any]]
    default_protocols: tuple[str, ...]
    primary_metric: str
    own_label_protocols: tuple[str, ...] = ()
    tolerance: float | None = None
    thresholds: int | None = None
    values_are_widths: bool = False
    mat_variables: tuple[str, ...] = ("gt",)
    from_mask: Literal["outline", "centre"] | None = None
    always_thin_labels: bool = False
    is_boundary: bool = True
    encloses_regions: bool = True
    threshold: float = 0.5
    has_fixed_threshold: bool = False
    loss: str | None = None
    threshold_protocols: tuple[tuple[TaskName, str], ...] = ()
    max_side_length: int | None = None


_SKELETON_OPTIONS = {"normalize": True, "drop_isolated": True}

TASKS: dict[TaskName, Task] = {
    "edge": Task(
        name="edge",
        is_thin=True,
        scorer="boundary",
        protocols={
            "standard": {"smooth": True, "suppress": True, "thin": True},
            "suppressed": {"thin": True},
            "crisp": {},
            "raw": {},
            "pre-seal": {"thin": True, "is_pre_seal": True},
        },
        default_protocols=("standard", "crisp"),
        own_label_protocols=("raw", "pre-seal"),
        primary_metric="ods",
        tolerance=0.0075,
        thresholds=99,
        mat_variables=("groundTruth", "edge", "edges", "Boundaries"),
        from_mask="outline",
        threshold=0.25,
    ),
    "skeleton": Task(
        name="skeleton",
        is_thin=True,
        scorer="boundary",
        protocols={
            "standard": _SKELETON_OPTIONS | {"suppress": True, "thin": True},
            "suppressed": _SKELETON_OPTIONS | {"thin": True},
            "crisp": _SKELETON_OPTIONS,
        },
        default_protocols=("standard", "crisp"),
        primary_metric="ods",
        tolerance=0.01,
        thresholds=100,
        values_are_widths=True,
        mat_variables=("symmetry", "sym", "skeleton", "gt"),
        from_mask="centre",
        always_thin_labels=True,
        is_boundary=False,
        threshold=0.25,
        threshold_protocols=(("edge", "standard"), ("edge", "crisp")),
    ),
    "saliency": Task(
        name="saliency",
        is_thin=False,
        scorer="saliency",
        protocols={"standard": {"stretch": True}, "unstretched": {"stretch": False}},
        default_protocols=("standard",),
        primary_metric="max_f",
        mat_variables=("mask", "gt"),
        encloses_regions=False,
        threshold_protocols=(("saliency", "unstretched"),),
        max_side_length=640,  # The benchmarks' images are 400 to 500 pixels wide.
    ),
    "mask": Task(
        name="mask",
        is_thin=False,
        scorer="mask",
        protocols={"standard": {}},
        default_protocols=("standard",),
        primary_metric="dice",
        mat_variables=("mask", "gt"),
        has_fixed_threshold=True,
        loss="soft_dice",
    ),
}


def get_task(name: str) -> Task:
    """Return the task called `name`, or raise EdgekitError with the closest valid name."""
    if name not in TASKS:
        raise EdgekitError(f"No task is named {name!r}. {suggest_name(name, TASKS)}")
    return TASKS[name]
