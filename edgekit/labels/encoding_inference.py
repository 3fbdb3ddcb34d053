"""Inference of one encoding for all label files of a data set."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

from edgekit.config.tasks import Task
from edgekit.errors import EdgekitError
from edgekit.labels.encoding import (
    MAX_ANNOTATORS,
    AmbiguousEncodingError,
    Encoding,
    Kind,
    format_value_list,
)
from edgekit.labels.layer import format_value
from edgekit.labels.statistics import LabelStatistics
from edgekit.labels.votes import infer_annotator_count

_COMMON_IGNORE_VALUES = (255, 65535)
_LABELME_IGNORE_CLASS = "__ignore__"
_MID_GRAY_LEVELS = range(12, 231)


def infer_encoding(
    statistics: Sequence[LabelStatistics], user_encoding: Encoding, task: Task
) -> Encoding:
    """Complete `user_encoding` from the `statistics` of all layers of a data set.

    Raises:
        AmbiguousEncodingError: The files have several possible interpretations.
        EdgekitError: A class in `user_encoding.classes` occurs in no file.
    """
    encoding = user_encoding if task.is_thin else replace(user_encoding, regions=None)
    has_ignore_class = any(_LABELME_IGNORE_CLASS in layer.class_names for layer in statistics)
    if has_ignore_class and _LABELME_IGNORE_CLASS not in encoding.class_values:
        ignore = dict.fromkeys((*encoding.ignore_values, _LABELME_IGNORE_CLASS))
        encoding = replace(encoding, ignore=tuple(ignore))
    if not statistics:
        return replace(encoding, kind="binary")
    return _EncodingInference(statistics, encoding, task).infer()


def is_majority(flags: Iterable[bool]) -> bool:
    """Return whether more than half of `flags` are true."""
    flags = list(flags)
    return sum(flags) > len(flags) / 2


class _EncodingInference:
    def __init__(self, layers: Sequence[LabelStatistics], settings: Encoding, task: Task) -> None:
        self.layers, self.settings, self.task = layers, settings, task
        self.expects_lines = task.is_thin and not settings.regions
        self.nonempty_layers = [layer for layer in layers if len(layer.values) > 1]
        self.multivalued_layers = [layer for layer in layers if len(layer.values) > 2]
        self.values = frozenset().union(*(layer.values for layer in layers))
        self.levels = frozenset().union(*(layer.levels for layer in layers))
        self.has_shapes = any(layer.form == "shapes" for layer in layers)

    def infer(self) -> Encoding:
        settings = self.settings
        self.check_classes_exist()
        self.check_ignore_value()
        self.check_filled_regions()
        kind = settings.kind or self.infer_kind()
        invert = self.infer_invert(kind) if settings.invert is None else settings.invert
        encoding = replace(settings, kind=kind, invert=invert)
        needs_threshold = bool(self.multivalued_layers) or min(self.levels) != 0
        if kind == "binary" and settings.threshold is None and needs_threshold:
            return replace(encoding, threshold=self.infer_threshold())
        if kind == "votes" and not settings.annotators:
            return replace(encoding, annotators=self.infer_annotators(invert))
        if kind in ("classes", "instances") and not (invert or settings.classes):
            self.check_background()
        return encoding

    def describe_values(self) -> str:
        """List all values, with the file that has the most as the example."""
        example = max(self.layers, key=lambda layer: len(layer.values))
        values = format_value_list(map(format_value, self.values))
        return f"The labels, such as {example.file}, have the values {values}."

    def check_classes_exist(self) -> None:
        names = frozenset().union(*(layer.class_names for layer in self.layers))
        gray_colors = ("#" + f"{name:02x}" * 3 for name in names if isinstance(name, int))
        spellings = {*map(str, names), *gray_colors}
        requested = list(self.settings.class_values)
        missing = [value for value in requested if str(value) not in spellings]
        # A small data set may lack some class numbers, but a missing name is probably a typo.
        if missing and (missing == requested or str in map(type, missing)):
            raise EdgekitError(
                f"No label has the class {format_value_list(missing)}. The classes in "
                f"{self.layers[0].file} and the other labels are "
                f"{format_value_list(names, 40) or 'none'}. List some of those in `classes`."
            )

    def check_ignore_value(self) -> None:
        """An isolated 255 or a negative value among small ones often denotes ignored pixels."""
        settings = self.settings
        if settings.classes or settings.invert or settings.kind in ("binary", "votes"):
            return
        if self.has_shapes or not self.multivalued_layers:
            return
        lowest, *_, second_highest, highest = sorted(self.values)
        is_isolated = highest in _COMMON_IGNORE_VALUES and second_highest < highest // 2
        are_intensities = self.has_vote_fractions() or (
            self.has_antialiased_strokes() and len(self.values) > 3
        )
        if lowest < 0 or (is_isolated and not are_intensities and not settings.kind):
            ignore_value = lowest if lowest < 0 else highest
            choices = {
                f"ignore={ignore_value}": f"pixels of value {ignore_value} are ignored",
                f"classes={highest}": f"the listed values, here only {highest}, are foreground",
            }
            if lowest >= 0:
                choices["kind=classes"] = "every nonzero value is foreground"
            raise AmbiguousEncodingError.from_choices(self.describe_values(), choices)

    def check_filled_regions(self) -> None:
        if self.expects_lines and is_majority(layer.is_filled for layer in self.nonempty_layers):
            example = next(layer for layer in self.nonempty_layers if layer.is_filled)
            raise AmbiguousEncodingError.from_choices(
                f"The labels, such as {example.file}, are filled regions, but the "
                f"{self.task.name} task needs lines. (For filled shapes, use the mask task.)",
                {
                    "regions=outline": "use the outline of each region",
                    "regions=centre": "use the centre line of each region",
                },
            )

    def has_antialiased_strokes(self) -> bool:
        return is_majority(layer.is_antialiased for layer in self.multivalued_layers)

    def has_vote_fractions(self) -> bool:
        """Return whether the levels are multiples of 255 / N, with most multiples in use."""

        def has_vote_levels(layer: LabelStatistics) -> bool:
            if layer.form != "grayscale" or len(layer.levels) > 2 * MAX_ANNOTATORS:
                return False
            count = infer_annotator_count(list(layer.levels))
            return bool(count and count > 1 and len(layer.levels) - 1 > count / 2)

        are_counts = max(self.levels) <= MAX_ANNOTATORS
        return not are_counts and is_majority(map(has_vote_levels, self.multivalued_layers))

    def infer_kind(self) -> Kind:
        settings = self.settings
        separates_objects = settings.regions == "centre" or (settings.regions and self.has_shapes)
        categorical_kind: Kind = "instances" if separates_objects else "classes"
        if self.has_shapes:
            return categorical_kind
        if settings.classes:
            return "classes"
        may_be_counts = max(self.levels) <= MAX_ANNOTATORS and len(self.values) > 2
        if not (self.multivalued_layers or may_be_counts):
            return "binary"
        layers = self.multivalued_layers or self.nonempty_layers
        is_grayscale = all(layer.form == "grayscale" for layer in layers)
        white_levels = [level for level in self.levels if level >= _MID_GRAY_LEVELS.stop]
        if is_grayscale and len(white_levels) > 1 and self.levels.isdisjoint(_MID_GRAY_LEVELS):
            return "binary"  # black and white, with noise from compression or resampling
        if self.expects_lines and self.task.values_are_widths:
            return "classes"
        may_be_votes = is_grayscale and not settings.ignore
        if may_be_votes and self.has_vote_fractions():
            return "votes" if self.expects_lines else self.infer_gray_mask_kind(categorical_kind)
        if self.has_antialiased_strokes() and not may_be_counts:
            return "binary"
        is_dense = len(self.values) - 1 > max(self.values) / 2
        if self.expects_lines and may_be_votes and may_be_counts and is_dense:
            raise AmbiguousEncodingError.from_choices(
                self.describe_values(),
                {
                    "kind=classes": "each value is a class of line, all from one annotator",
                    "kind=votes": "each value is the number of annotators who labeled the pixel",
                },
            )
        return categorical_kind

    def infer_gray_mask_kind(self, categorical_kind: Kind) -> Kind:
        if self.has_antialiased_strokes():
            return "binary"
        middle_value = sorted(self.values)[len(self.values) // 2]
        raise AmbiguousEncodingError.from_choices(
            self.describe_values(),
            {
                f"kind={categorical_kind}": "every nonzero value is foreground",
                "kind=votes": "each level is a fraction of annotators, of whom half must agree",
                f"ignore={middle_value}": f"pixels of value {middle_value} are ignored",
                f"classes={max(self.values)}": "the listed values are foreground",
            },
        )

    def infer_invert(self, kind: Kind) -> bool:
        layers = self.nonempty_layers
        if self.settings.classes or self.has_shapes or not layers:
            return False
        if kind in ("classes", "instances"):
            return is_majority(layer.most_common_value == 255 for layer in layers)
        choices = {
            "invert=false": "white is foreground in every file",
            "invert=true": "black is foreground in every file",
        }
        darkest = min(layers, key=lambda layer: layer.bright_fraction)
        brightest = max(layers, key=lambda layer: layer.bright_fraction)
        if not self.expects_lines:
            border_fraction = median(layer.bright_border_fraction for layer in layers)
            if border_fraction > 0.6 and self.settings.regions != "outline":
                problem = (
                    f"Most masks, such as {brightest.file}, look inverted: white at the border."
                )
                raise AmbiguousEncodingError.from_choices(problem, choices)
            return False
        if darkest.bright_fraction < 0.25 and brightest.bright_fraction > 0.75:
            raise AmbiguousEncodingError.from_choices(
                f"{darkest.file} is bright on black, but {brightest.file} is dark on white. "
                "If their polarity does differ, save all labels with the same one.",
                choices,
            )
        bright_fraction = median(layer.bright_fraction for layer in layers)
        if 0.4 < bright_fraction < 0.6:
            problem = f"Labels such as {brightest.file} are about half white and half black."
            raise AmbiguousEncodingError.from_choices(problem, choices)
        return bright_fraction > 0.5

    def infer_threshold(self) -> int:
        lowest, highest = min(self.levels), max(self.levels)
        if not self.expects_lines and highest > 128 >= lowest:
            return 128  # the threshold of the saliency benchmarks
        return (lowest + highest) // 2 if lowest < highest else 0

    def infer_annotators(self, invert: bool) -> int | None:
        levels = [255 - level if invert else level for level in self.levels]
        if max(levels) <= MAX_ANNOTATORS:
            return max(*levels, 1)
        count = infer_annotator_count(levels)
        # If no single file has this count, it is only a common multiple of differing counts.
        file_counts = (infer_annotator_count(list(layer.levels)) for layer in self.layers)
        return count if count in file_counts else None

    def check_background(self) -> None:
        """Require 0 to be the background, except for outlines, which separate any two values."""
        if self.settings.regions == "outline" or self.has_shapes or not self.nonempty_layers:
            return
        if median(layer.zero_border_fraction for layer in self.nonempty_layers) < 0.4:
            values = [format_value(value) for value in sorted(self.values)]
            raise AmbiguousEncodingError.from_choices(
                f"{self.describe_values()} Their background is not 0, so any value could be.",
                {
                    f"classes={values[0]}": f"{values[0]} is foreground; list several as [1,2]",
                    f"classes={values[1]}": f"{values[1]} is foreground",
                    f"ignore={values[-1]}": "in addition, the pixels of a value can be ignored",
                },
            )
