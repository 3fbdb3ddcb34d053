"""The networks of segmentation_models_pytorch (Iakubovskii, 2019) as one detector."""

import inspect
from collections.abc import Iterable
from typing import Any, override

import segmentation_models_pytorch as smp
import timm
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from edgekit import Detector, EdgekitError
from edgekit.detectors import Window
from edgekit.errors import suggest_name
from edgekit.io.hub_files import cap_timeouts

_TIMM_PREFIX = "tu-"
_RESERVED_ARGUMENTS = frozenset(
    {"encoder_name", "encoder_weights", "in_channels", "classes", "activation", "aux_params"}
)
_MIN_SIZES = {"pan": 128, "pspnet": 64}  # Their decoders pool the deepest features further.


class SegmentationNetwork(Detector):
    """An encoder and a decoder from segmentation_models_pytorch.

    Args:
        architecture: The name of a model class, such as "unet", "fpn" or "segformer".
        encoder: One of the library's encoders, or "tu-" followed by the name of a timm model.
        pretrained: Whether a new run starts from the encoder's ImageNet weights.
        arguments: Further arguments of the model class, such as `decoder_channels`.
        mean: The mean of each channel, for images in [0, 1]. The default is ImageNet's.
        std: The corresponding standard deviations.
        window: The input size of an encoder that takes only one, such as a ViT's 224. Images are
            then predicted in overlapping windows.
        in_channels: The number of image channels.
        num_classes: The number of output maps.

    Raises:
        EdgekitError: If a name is unknown, or the library rejects the combination.
    """

    context = 256

    def __init__(
        self,
        architecture: str = "unet",
        encoder: str = "resnet34",
        pretrained: bool = True,
        arguments: dict[str, Any] | None = None,
        mean: tuple[float, ...] | None = None,
        std: tuple[PositiveFloat, ...] | None = None,
        window: PositiveInt | None = None,
        in_channels: int = 3,
        num_classes: int = 1,
    ) -> None:
        super().__init__()
        architecture, arguments = architecture.lower(), arguments or {}
        _validate_names(architecture, encoder, arguments)
        self.pretrained, self.mean, self.std = pretrained, mean or self.mean, std or self.std
        self._model_arguments = arguments | {
            "arch": architecture,
            "encoder_name": encoder,
            "in_channels": in_channels,
            "classes": num_classes,
        }
        try:
            self.network = smp.create_model(encoder_weights=None, **self._model_arguments)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise EdgekitError(
                f"segmentation_models_pytorch cannot build {architecture!r} on the encoder "
                f"{encoder!r} with the arguments {arguments}: {error}"
            ) from None
        self.size_multiple = self.network.encoder.output_stride
        self.min_size = _MIN_SIZES.get(architecture, 2 * self.size_multiple)
        if window:
            self.window, self.min_size = Window(window, max(3 * window // 4, 1)), window

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    @override
    def load_pretrained(self) -> None:
        if not self.pretrained:
            return
        try:
            with cap_timeouts():
                pretrained = smp.create_model(encoder_weights="imagenet", **self._model_arguments)
        except Exception as error:  # The Hub, its HTTP client and timm share no base class.
            raise EdgekitError(
                f"Cannot get the ImageNet weights of {self._model_arguments['encoder_name']!r} "
                f"({type(error).__name__}). Run once with a network connection, or start from "
                "random weights with detector.pretrained=false."
            ) from None
        # Some encoders override `load_state_dict` to remove the keys of a classifier.
        nn.Module.load_state_dict(self.network.encoder, pretrained.encoder.state_dict())

    @override
    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        return self.network.encoder.parameters() if self.pretrained else ()


def _validate_names(architecture: str, encoder: str, arguments: dict[str, Any]) -> None:
    """Accept only built-in names, because timm can also take a download location or a file."""
    if architecture not in smp.MODEL_ARCHITECTURES_MAPPING:
        hint = suggest_name(architecture, smp.MODEL_ARCHITECTURES_MAPPING)
        raise EdgekitError(f"detector.architecture is {architecture!r}, which is unknown. {hint}")
    timm_name = encoder.removeprefix(_TIMM_PREFIX)
    is_timm_model = timm_name != encoder and ":" not in encoder and timm.is_model(timm_name)
    if not is_timm_model and encoder not in smp.encoders.get_encoder_names():
        raise EdgekitError(
            f"detector.encoder is {encoder!r}, which is unknown. Use a name from "
            f"smp.encoders.get_encoder_names(), or {_TIMM_PREFIX!r} and a name from "
            "timm.list_models()."
        )
    model_class = smp.MODEL_ARCHITECTURES_MAPPING[architecture]
    parameters = inspect.signature(model_class.__init__).parameters
    valid_names = parameters.keys() - _RESERVED_ARGUMENTS - {"self", "kwargs"}
    if unknown_names := sorted(arguments.keys() - valid_names):
        raise EdgekitError(
            f"detector.arguments cannot set {unknown_names[0]!r} for {architecture!r}. "
            f"{suggest_name(unknown_names[0], valid_names)}"
        )
