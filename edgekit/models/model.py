"""A detector and its optional MatchED head as one network, from images to probabilities."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from edgekit.config.base import ComponentConfig, construct, to_plain_data
from edgekit.config.model import ModelConfig
from edgekit.config.tasks import TaskName
from edgekit.detectors import Detector
from edgekit.errors import EdgekitError
from edgekit.matched.head import MatchEDHead
from edgekit.registry import DETECTORS, get_class_path, get_distribution_name


class Model(nn.Module):
    """Maps images (B, C, H, W) in [0, 1], of any size, to probabilities (B, K, H, W).

    C and K are the detector's `in_channels` and `num_classes`.

    Args:
        detector: The network that computes the raw maps.
        head: The MatchED head. It is applied to each class separately, once it is attached.
        task: A key of `edgekit.config.tasks.TASKS`.
        class_names: The name of each class. The default is "0", "1", ... for K > 1.

    Raises:
        EdgekitError: If `detector` is not a `Detector`, its `mean` or `std` does not have C
            values, or `class_names` does not have K entries.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        detector: Detector,
        head: MatchEDHead | None = None,
        task: TaskName = "edge",
        class_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(detector, Detector):
            raise EdgekitError(f"{type(detector).__name__} must be a subclass of edgekit.Detector.")
        detector.validate_normalization()
        self.task = task
        self.class_names = _resolve_class_names(detector, class_names)
        self.detector = detector
        self.head = head
        for name, values in ("mean", detector.mean), ("std", detector.std):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        """Build the network with randomly initialized weights. Nothing is downloaded.

        Constructor parameters named `task`, `in_channels` and `num_classes` receive the values of
        `config`, unless the detector's options set one of the last two.

        Raises:
            EdgekitError: If the detector is not installed, or rejects its options.
        """
        options = config.detector.options
        shape = {"in_channels": config.in_channels, "num_classes": config.num_classes}
        provided = {name: value for name, value in shape.items() if name not in options}
        detector = construct(
            _resolve_detector_class(config),
            options,
            f"The detector {config.detector.name!r}",
            {"task": config.task, **provided},
            ("name",),
        )
        if config.in_channels not in (detector.in_channels, Detector.in_channels):
            raise EdgekitError(
                f"in_channels is {config.in_channels}, but the detector {config.detector.name!r} "
                f"takes {detector.in_channels} channels. Use one with an `in_channels` parameter."
            )
        head = MatchEDHead(**dict(config.head)) if config.head else None
        return cls(detector, head, config.task, config.class_names)

    def get_config(self, class_names: Sequence[str] | None = None, **metadata: Any) -> ModelConfig:
        """Return the config from which `from_config` rebuilds this network.

        A head that was never attached is omitted.

        Args:
            class_names: K names that replace the model's own.
            **metadata: Further fields of `ModelConfig`, such as `threshold`.

        Raises:
            EdgekitError: If an argument of the detector's constructor is not plain data.
        """
        detector_class = type(self.detector)
        entry = DETECTORS.find_entry(detector_class)
        name = entry.name if entry else get_class_path(detector_class)
        return ModelConfig(
            task=self.task,
            detector=ComponentConfig(name=name, **_collect_options(self.detector)),
            package=get_distribution_name(entry) if entry else None,
            in_channels=self.in_channels,
            class_names=_resolve_class_names(self.detector, class_names or self.class_names),
            head=self.head.shape if self.head and self.is_crisp else None,
            **metadata,
        )

    def load_weights(self, weights: Mapping[str, Any], detector: ComponentConfig) -> None:
        """Load a state dict.

        Raises:
            EdgekitError: If keys or shapes do not match. The message describes `detector`.
        """
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            detail = str(error).partition("\n")[2] or str(error)
            raise EdgekitError(
                f"The checkpoint's weights do not fit {detector.describe()}: "
                f"{textwrap.shorten(detail, 200)}"
            ) from None

    @property
    def in_channels(self) -> int:
        """C, the number of image channels."""
        return self.detector.in_channels

    @property
    def num_classes(self) -> int:
        """K, the number of output maps."""
        return self.detector.num_classes

    @property
    def is_crisp(self) -> bool:
        """Whether the model has an attached head."""
        return self.head is not None and self.head.attached

    def preprocess(self, images: Tensor) -> Tensor:
        """Normalize `images` (B, C, H, W) and pad them to `size_multiple` and `min_size`.

        Raises:
            EdgekitError: If `images` has neither C channels nor one, which is broadcast.
        """
        if images.shape[-3] not in (self.in_channels, 1):
            raise EdgekitError(
                f"The images have {images.shape[-3]} channels, but "
                f"{type(self.detector).__name__}.in_channels is {self.in_channels}."
            )
        multiple, min_size = self.detector.size_multiple, self.detector.min_size
        padded_size = [
            (symbolic_max(length, min_size) + multiple - 1) // multiple * multiple
            for length in images.shape[-2:]
        ]
        return pad_symmetric((images - self.mean) / self.std, padded_size)

    def predict_raw(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, H, W) in [0, 1] to the detector's probabilities (B, K, H, W)."""
        height, width = images.shape[-2:]
        probabilities = self.detector.predict(self.preprocess(images))
        return probabilities.narrow(-2, 0, height).narrow(-1, 0, width)

    def apply_head(self, raw: Tensor) -> Tensor:
        """Apply the head to each map of `raw` (B, K, H, W), or return `raw` without a head."""
        if self.head is None or not self.head.attached:
            return raw
        if raw.shape[1] == 1:  # Avoid two reshapes in exported graphs.
            return self.head.predict(raw)
        return self.head.predict(raw.flatten(0, 1)[:, None]).reshape(raw.shape)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, H, W) in [0, 1] to the final probabilities (B, K, H, W)."""
        return self.apply_head(self.predict_raw(images))


def symbolic_max(size: int, other: int) -> int:
    """Return the larger of two sizes, as a symbolic expression in an exported graph."""
    return cast(int, torch.sym_max(size, other))


def pad_symmetric(images: Tensor, size: Sequence[int]) -> Tensor:
    """Pad `images` (..., H, W) at the bottom and right, like NumPy's "symmetric" mode.

    Replicate padding would widen the dark border of many images into a band with a false edge.

    Args:
        images: The tensor to pad.
        size: The padded (height, width), at least (H, W).

    >>> pad_symmetric(torch.tensor([[1, 2, 3]]), (1, 8)).tolist()
    [[1, 2, 3, 3, 2, 1, 1, 2]]
    """
    for axis, padded_length in zip((-2, -1), size, strict=True):
        length = images.shape[axis]
        if torch.compiler.is_exporting() or padded_length != length:
            # index_select is slow, so it gathers only the padding. The indices start at the last
            # pixel, so that they are never empty in an exported graph.
            indices = torch.arange(length - 1, padded_length, device=images.device)
            # Float division, because OpenCV cannot run the graph that `//` exports.
            indices = indices - ((indices + 0.5) / (2 * length)).long() * (2 * length)
            tail = images.index_select(axis, torch.minimum(indices, 2 * length - 1 - indices))
            images = torch.cat([images.narrow(axis, 0, length - 1), tail], axis)
    return images


def _resolve_class_names(detector: Detector, class_names: Sequence[str]) -> tuple[str, ...]:
    num_classes = detector.num_classes
    if not class_names:
        return tuple(map(str, range(num_classes))) if num_classes > 1 else ()
    if len(class_names) != num_classes:
        raise EdgekitError(
            f"class_names has {len(class_names)} entries, but {type(detector).__name__}."
            f"num_classes is {num_classes}. Give one name for each class."
        )
    return tuple(class_names)


def _collect_options(detector: Detector) -> dict[str, Any]:
    """Return the constructor's arguments as plain data, without those in `ModelConfig` itself."""
    detector_class = type(detector)
    parameters = inspect.signature(detector_class.__init__).parameters
    shape = {"in_channels": detector.in_channels, "num_classes": detector.num_classes}
    options = {}
    for name, value in detector.get_init_arguments().items():
        if name in ("task", "name") or (name in shape and value == shape[name]):
            continue
        if (plain_value := to_plain_data(value)) is not NotImplemented:
            options[name] = plain_value
        elif value is not parameters[name].default:
            raise EdgekitError(
                f"{detector_class.__name__}'s argument {name!r} is a Python object, which a "
                "checkpoint cannot store. Pass only numbers, strings and lists of them."
            )
    return options


def _resolve_detector_class(config: ModelConfig) -> type:
    """Find the detector's class. A module that the checkpoint names is never imported."""
    name = config.detector.name
    if ":" in name:
        matches = [cls for cls in _iterate_subclasses(Detector) if get_class_path(cls) == name]
        if matches:
            return matches[-1]
        raise EdgekitError(
            f"This model's detector is the class {name}, which no package registers. Import it "
            "before you load the model, or install it as a plugin under `edgekit.detectors`."
        )
    if config.package and name not in {entry.name for entry in DETECTORS.list_entries()}:
        raise EdgekitError(
            f"This model's detector {name!r} comes from the package {config.package}, which is "
            f"missing or too old. Install {config.package}."
        )
    return DETECTORS.load(name)


def _iterate_subclasses(base_class: type[Detector]) -> Iterator[type]:
    for subclass in base_class.__subclasses__():
        yield from (subclass, *_iterate_subclasses(subclass))
