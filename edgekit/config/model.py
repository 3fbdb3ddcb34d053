"""The config of a trained model, which is stored as JSON beside its weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from edgekit.config.bands import BandConfig
from edgekit.config.base import BaseConfig, ComponentConfig, validate
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.matched import HeadConfig
from edgekit.config.tasks import TASKS, TaskName, get_task

ValidTaskName = Annotated[TaskName, AfterValidator(lambda name: get_task(name).name)]
Threshold = Annotated[float, Field(gt=0, le=1)]
LineProfile = Literal["step", "ridge"]


class PredictConfig(BaseConfig):
    """The `predict` section. docs/recipes.md describes each key."""

    scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (1,)
    crf: bool = False
    line_profile: LineProfile | Literal["auto"] = "auto"


class ModelConfig(BaseConfig):
    """Everything that a trained model needs besides its weights.

    Attributes:
        task: A key of `TASKS`.
        detector: The detector with every option stated, so that a changed default does not affect
            stored models. A class that no package registers is named "module:Class".
        package: The distribution that provides the detector.
        in_channels: The number of image channels.
        bands: The source and the range of each channel. None for a model that takes RGB, or that
            was trained on tensors.
        class_names: The name of each output channel. Empty for one unnamed class.
        head: The shape of the MatchED head, or None if no head was trained.
        predict: The prediction settings.
        threshold: The best threshold on held-out validation images. For a thick map, it applies
            after non-maximum suppression.
        raw_threshold: The same for the detector's raw map, if the model has a head.
        line_threshold: The threshold at which the head's connected lines scored best. If None,
            lines use `threshold`.
        class_thresholds: For several classes, the `threshold` of each, which is then their mean. A
            class without validation labels has None, and uses the mean.
        raw_class_thresholds: The same for `raw_threshold`.
        region_level: The level at which the raw map's regions scored best on held-out images.
        working_size: The square root of a training image's area, if each showed a whole scene.
            None for data at a fixed scale, such as scans and tiles.
        line_profile: Whether the training labels followed the image's steps or its ridges. None if
            it was not measured. `predict.line_profile` overrides it.
        trained_on: The training data, including that of the initial weights and the teacher.
        sensor_range: The values that map to black and white, if the model takes RGB and its
            training images had more than 8 bits.
        seen: The fingerprint of the training data: its split, hashes, windows and label encoding.
    """

    task: ValidTaskName = "edge"
    detector: ComponentConfig
    package: str | None = None
    in_channels: PositiveInt = 3
    bands: BandConfig | None = None
    class_names: tuple[str, ...] = ()
    head: HeadConfig | None = None
    predict: PredictConfig = PredictConfig()
    threshold: Threshold | None = None
    raw_threshold: Threshold | None = None
    line_threshold: Threshold | None = None
    class_thresholds: tuple[Threshold | None, ...] = ()
    raw_class_thresholds: tuple[Threshold | None, ...] = ()
    region_level: Annotated[float, Field(ge=0, le=1)] | None = None
    working_size: PositiveInt | None = None
    line_profile: LineProfile | None = None
    trained_on: tuple[str, ...] = ()
    sensor_range: tuple[float, float] | None = None
    seen: DatasetFingerprint | None = None

    @classmethod
    def from_dict(cls, data: Any, origin: str) -> Self:
        """Validate `data`. The message of any EdgekitError starts with `origin`."""
        return validate(cls, data, origin)

    @model_validator(mode="after")
    def _check_band_count(self) -> Self:
        if self.bands and (count := self.bands.channel_count) != self.in_channels:
            raise ValueError(f"`bands` has {count} channels, but in_channels is {self.in_channels}")
        return self

    @model_validator(mode="after")
    def _check_threshold_counts(self) -> Self:
        for thresholds in self.class_thresholds, self.raw_class_thresholds:
            if len(thresholds) not in (0, self.num_classes):
                raise ValueError(f"{self.num_classes} classes have {len(thresholds)} thresholds")
        return self

    def resolve_bands(self) -> BandConfig | None:
        """Return how images become this model's channels, or None if they are read as RGB."""
        if self.bands or self.in_channels == len("RGB"):
            return self.bands
        ranges = [self.sensor_range] if self.sensor_range else []
        return BandConfig(counts=(self.in_channels,)).with_ranges(ranges)

    @property
    def num_classes(self) -> int:
        """The number of output channels."""
        return len(self.class_names) or 1

    @property
    def snaps_to_edges(self) -> bool:
        """Whether lines are moved to the image's steps, which would pull them off a ridge."""
        requested_profile = self.predict.line_profile
        profile = self.line_profile if requested_profile == "auto" else requested_profile
        return profile == "step" if profile else TASKS[self.task].is_boundary

    def get_threshold(self, raw: bool = False) -> float:
        """Return the stored threshold of the final or the `raw` map, or else the task's."""
        stored_threshold = self.raw_threshold if raw and self.head else self.threshold
        return stored_threshold or TASKS[self.task].threshold

    def get_class_thresholds(self, raw: bool = False) -> tuple[float, ...]:
        """Return `get_threshold` for each class."""
        return tuple(self.select_class(i).get_threshold(raw) for i in range(self.num_classes))

    def select_class(self, index: int) -> Self:
        """Return the single-class config of class `index`, with that class's thresholds."""
        if self.num_classes == 1:
            return self
        changes: dict[str, Any] = {"class_thresholds": (), "raw_class_thresholds": ()}
        for prefix in "", "raw_":
            thresholds = getattr(self, f"{prefix}class_thresholds")
            if thresholds and thresholds[index]:
                changes[f"{prefix}threshold"] = thresholds[index]
        return self.model_copy(update=changes | {"class_names": (self.class_names[index],)})

    def get_line_threshold(self, raw: bool = False) -> float:
        """Like `get_threshold`, but for connected lines, polylines and the graphs of lines."""
        return (None if raw else self.line_threshold) or self.get_threshold(raw)

    def without_head(self) -> Self:
        """Return a copy without the head, whose `threshold` is that of the raw map."""
        changes: dict[str, Any] = {"head": None, "line_threshold": None}
        changes |= {"threshold": self.raw_threshold, "raw_threshold": None}
        changes |= {"class_thresholds": self.raw_class_thresholds, "raw_class_thresholds": ()}
        return self.model_copy(update=changes) if self.head else self
