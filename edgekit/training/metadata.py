"""What a model records about its training data."""

from dataclasses import dataclass, field
from typing import Any, Self

from edgekit.config.bands import BandConfig
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.model import LineProfile, ModelConfig
from edgekit.data.module import DataModule
from edgekit.images import SensorRange

_THRESHOLD_FIELDS = {
    *("threshold", "raw_threshold", "class_thresholds", "raw_class_thresholds"),
    *("line_threshold", "region_level"),
}


@dataclass
class ModelMetadata:
    """The fields of a `ModelConfig` that training determines. `ModelConfig` describes each."""

    trained_on: tuple[str, ...] = ()
    seen: DatasetFingerprint | None = None
    sensor_range: SensorRange | None = None
    working_size: int | None = None
    line_profile: LineProfile | None = None
    thresholds: dict[str, Any] = field(default_factory=dict)
    """The thresholds by field name, if the current weights have been validated."""
    bands: BandConfig | None = None

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        return cls(
            config.trained_on,
            config.seen,
            config.sensor_range,
            config.working_size,
            config.line_profile,
            config.model_dump(include=_THRESHOLD_FIELDS),
            bands=config.bands,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return `ModelConfig` arguments as plain data, which a state dict can hold."""
        fields = vars(self) | {"seen": self.seen and self.seen.to_dict()}
        fields["bands"] = self.bands and self.bands.to_dict()
        del fields["thresholds"]
        return fields | self.thresholds

    def add_training_data(self, data: DataModule | None) -> None:
        """Record that the model trains on `data`, or on a user's DataLoader if that is None."""
        descriptions = data.trained_on if data else ("a user-provided DataLoader",)
        self.trained_on = tuple(dict.fromkeys((*descriptions, *self.trained_on)))
        self.working_size = data.working_size if data else None
        if data:
            self.seen = data.fingerprint.merge_training_hashes(self.seen)
            self.sensor_range, self.bands = data.sensor_range, data.band_config
            self.line_profile = data.line_profile or self.line_profile
