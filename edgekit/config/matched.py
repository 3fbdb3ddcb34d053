"""The settings of the MatchED head, whose defaults also apply outside a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from edgekit.config.base import BaseConfig, Fraction

Margin = Annotated[int, Field(ge=0, le=64)]
Distance = Literal["manhattan", "euclidean"]


class HeadConfig(BaseConfig):
    """The constructor arguments of `MatchEDHead`, as a checkpoint stores them."""

    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (16, 16, 32, 32, 16)
    dilations: tuple[PositiveInt, ...] = (1, 1, 1, 1, 1)
    separable: bool = False
    margin: Margin = 0
    """A stored head without this key was trained and scored with no margin."""

    @property
    def shape(self) -> "HeadConfig":
        """The head's architecture, without the training settings of a subclass."""
        return HeadConfig(**self.layers, margin=self.margin)

    @property
    def layers(self) -> dict[str, Any]:
        """The arguments that determine the shapes of the weights."""
        return {
            "widths": [*self.widths],
            "dilations": [*self.dilations],
            "separable": self.separable,
        }

    @model_validator(mode="after")
    def _check_layer_count(self) -> Self:
        if len(self.widths) != len(self.dilations):
            raise ValueError(
                "`widths` and `dilations` must have the same length, "
                f"got {len(self.widths)} and {len(self.dilations)}."
            )
        return self


class MatchEDConfig(HeadConfig):
    """The `matched` section of a recipe. docs/recipes.md describes each key."""

    margin: Margin = 2
    start: Annotated[float, Field(ge=0, lt=1)] = 0.5
    weight: NonNegativeFloat = 1.0
    alpha: NonNegativeFloat = 25
    max_distance: Annotated[int, Field(ge=0, le=64)] = 4
    distance: Distance = "manhattan"
    min_confidence: Fraction = 0.01
    beta: NonNegativeFloat | None = None
    schedule: Literal["own", "shared"] = "own"
    skip_rescaled: bool = False
    lr: PositiveFloat | None = None


DEFAULT_MATCHED = MatchEDConfig()
