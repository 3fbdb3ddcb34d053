"""The schema of a recipe. docs/recipes.md describes each key."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    model_validator,
)

from edgekit.config.base import BaseConfig, ComponentConfig, Fraction, validate
from edgekit.config.matched import MatchEDConfig
from edgekit.config.model import ModelConfig, PredictConfig, ValidTaskName
from edgekit.config.tolerance import Tolerance, normalize_tolerance

Decay = Annotated[float, Field(ge=0, lt=1)]

PluginConfig = Annotated[
    ComponentConfig,
    BeforeValidator(lambda entry: {"name": entry} if isinstance(entry, str) else entry),
]
"""A registered name with its arguments, or a bare name."""


class AugmentConfig(BaseConfig):
    """The `data.augment` section."""

    flip: bool = True
    quarter_turns: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0
    scale: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    colour: Fraction = 0
    blank: Fraction = 0
    rim: Fraction = 0
    transforms: tuple[PluginConfig, ...] = ()
    views: PositiveInt | None = None
    label_offset: tuple[float, float] = (0, 0)
    ignore_border: NonNegativeInt = 0


class TrainingSetConfig(ComponentConfig):
    """A data set, and the number of crops per image in an epoch."""

    repeat: PositiveInt = 1


class DataConfig(TrainingSetConfig):
    """The `data` section. Further keys are options of the data set."""

    # These keys apply to any data set, so they are inherited when `name` changes.
    loader_keys: ClassVar = frozenset({"crop", "batch_size", "workers", "augment", "val_images"})

    crop: Annotated[int, Field(ge=8, le=8192)] | None = 320
    batch_size: PositiveInt = 8
    workers: NonNegativeInt | Literal["auto"] = "auto"
    augment: AugmentConfig = AugmentConfig()
    val_images: PositiveInt | None = None
    tolerance: Annotated[Tolerance, AfterValidator(normalize_tolerance)] | None = None
    whole_scenes: bool | None = None
    train_on_val: StrictBool | PositiveInt | bool = False
    drop_leaks: bool = False
    report_split: Literal["test", "val"] = "test"
    extra: tuple[TrainingSetConfig, ...] = ()
    held_out: tuple[ComponentConfig, ...] = ()

    @model_validator(mode="after")
    def _check_uncropped_batches(self) -> Self:
        if self.crop is None and (self.batch_size > 1 or self.augment.transforms):
            raise ValueError(
                "With `crop: null`, images keep their sizes. Set `batch_size: 1`, with "
                "`trainer.accumulate_grad_batches` for a larger batch, and name no `transforms`."
            )
        return self

    @property
    def moved_val_count(self) -> int:
        """The number of images that move from the start of val to train."""
        return 0 if isinstance(self.train_on_val, bool) else self.train_on_val


class DistillConfig(BaseConfig):
    """The `distill` section."""

    teacher: str
    weight: PositiveFloat = 1.0
    detector: dict[str, Any] = Field(default_factory=dict)
    predict: PredictConfig | None = None


class OptimizerConfig(BaseConfig):
    """The `optimizer` section."""

    name: Literal["adam", "adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-3
    backbone_lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat = 0
    decay_biases: bool = False
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    momentum: Fraction = 0.9
    fused: bool = False


class ScheduleConfig(BaseConfig):
    """The `schedule` section. Times are fractions of the run's total steps."""

    decay: Literal["cosine", "linear", "steps", "none"] = "cosine"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    milestones: tuple[Fraction, ...] = ()
    power: PositiveFloat = 1


class TrainerConfig(BaseConfig):
    """The `trainer` section: arguments of Lightning's Trainer, then edgekit's own keys."""

    max_epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: PositiveInt | Literal["auto", -1] | list[NonNegativeInt] = "auto"
    num_nodes: PositiveInt = 1
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", "32", 32] = "auto"
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: PositiveFloat | None = None
    sync_batchnorm: bool = False
    check_val_every_n_epoch: PositiveInt = 1
    limit_train_batches: PositiveInt | None = None
    limit_val_batches: NonNegativeInt | None = None
    log_every_n_steps: PositiveInt = 20
    enable_progress_bar: bool = True
    deterministic: bool = False
    callbacks: tuple[PluginConfig, ...] = ()
    loggers: tuple[PluginConfig, ...] = ()

    channels_last: bool = True
    compile: bool = False
    feature_cache: str | None = None
    weight_averaging: Annotated[float, Field(gt=0, lt=1)] | None = None


class WandbConfig(BaseConfig):
    """The `wandb` section."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["online", "offline", "disabled"] | None = None
    log_model: bool = False


class SweepConfig(BaseConfig):
    """The `sweep` section."""

    over: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    seeds: PositiveInt = 1


class Recipe(BaseConfig):
    """A validated recipe."""

    task: ValidTaskName = "edge"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    detector: ComponentConfig
    init: str | None = None
    freeze_detector: bool = False
    loss: ComponentConfig | None = None
    distill: DistillConfig | None = None
    data: DataConfig | None = None
    matched: MatchEDConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    trainer: TrainerConfig = TrainerConfig()
    predict: PredictConfig = PredictConfig()
    wandb: WandbConfig | None = None
    sweep: SweepConfig | None = None

    @classmethod
    def from_dict(cls, data: Any, origin: str = "The recipe") -> Self:
        """Validate `data`. The message of any EdgekitError starts with `origin`."""
        return validate(cls, data, origin)

    @model_validator(mode="after")
    def _check_frozen_detector(self) -> Self:
        if self.freeze_detector and (not self.matched or self.matched.start):
            raise ValueError("With `freeze_detector`, only the head trains. Set matched.start=0.")
        if self.freeze_detector and self.distill:
            raise ValueError("A frozen detector cannot learn from a teacher. Set distill=null.")
        return self

    def to_model_config(self) -> ModelConfig:
        """Return the config of the model that this recipe trains."""
        head = self.matched.shape if self.matched else None
        return ModelConfig(task=self.task, detector=self.detector, head=head, predict=self.predict)
