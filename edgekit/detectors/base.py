"""The interface between a detector and the rest of edgekit."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from edgekit.batch import Batch
from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.base import ComponentConfig
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.normalization import IMAGENET_MEAN, IMAGENET_STD, adapt_statistic
from edgekit.errors import EdgekitError
from edgekit.losses import Loss, compute_total_loss
from edgekit.losses.cross_entropy import BalancedCrossEntropy, CrossEntropy
from edgekit.registry import LOSSES


class Step(NamedTuple):
    """The result of `Detector.training_step`.

    Attributes:
        loss: A scalar of any magnitude.
        probabilities: (B, K, H, W), attached to the graph, as the input of the MatchED head. None
            if the training pass differs from prediction; the head then trains on `predict`.
    """

    loss: Tensor
    probabilities: Tensor | None


class Window(NamedTuple):
    """Sliding-window prediction: square windows of `size` pixels, averaged where they overlap."""

    size: int
    stride: int


class _DefaultStatistic:
    """A default for `mean` or `std` that has one value for each of a detector's `in_channels`."""

    def __init__(self, rgb_values: tuple[float, ...]) -> None:
        self.rgb_values = rgb_values

    def __get__(self, detector: "Detector | None", owner: "type[Detector]") -> tuple[float, ...]:
        in_channels = owner.in_channels if detector is None else detector.in_channels
        return adapt_statistic(self.rgb_values, in_channels)


class Detector(nn.Module):
    """A network that maps images to one logit per pixel and class. Only `forward` is required.

    The typed keyword arguments of the constructor are the recipe's options. Parameters named
    `task`, `in_channels` and `num_classes` receive the model's values instead. Every method
    receives images that are normalized with `mean` and `std`, and padded to `size_multiple` and
    `min_size`.

    Attributes:
        in_channels: C, the number of image channels. A constructor parameter of this name sets it.
        num_classes: K, the number of output maps. A constructor parameter of this name sets it.
        mean: The mean of each channel, for images in [0, 1]. The default is ImageNet's, averaged
            over red, green and blue if `in_channels` is not 3.
        std: The standard deviation of each channel, with the same kind of default.
        size_multiple: The height and width of the input are multiples of this.
        min_size: The minimum height and width of the input.
        context: The radius of the receptive field in pixels, and so the overlap between tiles.
        tile: The tile size, for networks whose attention makes larger tiles slow. With None, the
            memory budget determines it.
        window: Sliding windows, for a detector whose input must have the training crop's size.
        exportable: Whether the detector can be exported to ONNX.
        published_metadata: For `edgekit import`: fields of `ModelConfig`, such as `trained_on`,
            by the first 8 hexadecimal digits of the SHA-256 of a published weights file.
    """

    in_channels: int = RGB_CHANNELS
    num_classes: int = 1
    mean: tuple[float, ...] = _DefaultStatistic(IMAGENET_MEAN)  # type: ignore[assignment]
    std: tuple[float, ...] = _DefaultStatistic(IMAGENET_STD)  # type: ignore[assignment]
    size_multiple: int = 1
    min_size: int = 1
    context: int = 128
    tile: int | None = None
    window: Window | None = None
    exportable: bool = True
    published_metadata: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        detector = super().__new__(cls)
        vars(detector)["_init_arguments"] = args, kwargs
        return detector

    def __init__(self) -> None:
        super().__init__()
        arguments = self.get_init_arguments()
        for name in ("in_channels", "num_classes"):
            if isinstance(arguments.get(name), int):
                vars(self)[name] = arguments[name]

    def get_init_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, including the defaults."""
        signature = inspect.signature(self.__init__)  # type: ignore[misc]
        args, kwargs = vars(self)["_init_arguments"]
        bound = signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        # Empty *args and **kwargs are omitted, because they cannot be passed again by name.
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return {
            name: value
            for name, value in bound.arguments.items()
            if signature.parameters[name].kind not in variadic_kinds or value
        }

    def validate_normalization(self) -> None:
        """Check that `mean` and `std` have one value per input channel.

        Raises:
            EdgekitError: If the length of either differs from `in_channels`.
        """
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) != self.in_channels:
                raise EdgekitError(
                    f"{type(self).__name__}.{name} has {len(values)} values, but in_channels is "
                    f"{self.in_channels}. Set `in_channels` to the number of image channels, and "
                    f"give `{name}` one value per channel."
                )

    def find_ignored_options(self) -> dict[str, str]:
        """Return the reason why an option has no effect, by the option's name.

        A new run refuses a recipe that sets such an option. Stored models are not checked, so
        that they still open.
        """
        return {}

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, C, H, W) to logits (B, K, H, W)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(images).")

    def predict(self, images: Tensor) -> Tensor:
        """Map images (B, C, H, W) to float32 probabilities (B, K, H, W).

        Override this if prediction is more than the sigmoid of `forward`.
        """
        return torch.sigmoid(self(images).float())

    def side_outputs(self, images: Tensor) -> Sequence[Tensor]:
        """Return every supervised logit map (B, K, H, W). The last one is the prediction."""
        return [self(images)]

    def default_loss(self, task: TaskName) -> Loss:
        """Return the loss for `task` that is used if the recipe has no `loss` section."""
        if loss_name := TASKS[task].loss:
            return ComponentConfig(name=loss_name).build(LOSSES)
        return BalancedCrossEntropy() if TASKS[task].is_thin else CrossEntropy()

    def training_step(self, batch: Batch, loss: Loss) -> Step:
        """Sum `loss` over the side outputs. Override this for any other objective.

        Args:
            batch: Normalized, padded images with labels for K classes.
            loss: The loss, which `compute_total_loss` applies to the classes.

        Returns:
            The total loss, and the probabilities (B, K, H, W) of the last side output.
        """
        outputs = [logits.float() for logits in self.side_outputs(batch.images)]
        return Step(self.compute_loss(outputs, batch, loss), torch.sigmoid(outputs[-1]))

    def compute_loss(self, outputs: Sequence[Tensor], batch: Batch, loss: Loss) -> Tensor:
        """Return the scalar sum of `loss` over the float32 side `outputs`, each (B, K, H, W)."""
        return compute_total_loss(loss, outputs, batch)

    def load_pretrained(self) -> None:
        """Load the initial weights. Called when a new run starts, never to open a checkpoint."""

    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters whose learning rate is the recipe's `optimizer.backbone_lr`."""
        return ()

    def cache_features(self, folder: Path) -> None:
        """Cache a frozen backbone's features in the directory `folder`, for repeated crops."""

    def fold(self) -> None:
        """Rewrite the network in place into an equivalent, faster one for inference only."""

    @classmethod
    def translate_weights(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a state dict from its authors' layout to this class's, for `edgekit import`.

        Args:
            weights: The file's tensors, without a wrapper's prefix such as "module.". Keys that
                are already in this class's layout must be kept.
        """
        return dict(weights)

    @classmethod
    def infer_options(
        cls, weights: Mapping[str, Tensor], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the user's constructor `options`, plus those that the translated `weights` imply.

        Raises:
            EdgekitError: If a required option is neither given nor inferable.
        """
        return dict(options)
