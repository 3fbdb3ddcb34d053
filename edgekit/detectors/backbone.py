"""timm models as multi-scale feature extractors."""

import inspect
import logging
from collections.abc import Iterable
from typing import Any, Self, override

import timm
import torch
from timm.models import model_entrypoint, split_model_name_tag
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.detectors.base import Detector
from edgekit.detectors.layers import keep_depthwise_in_float32
from edgekit.detectors.normalization import adapt_statistic
from edgekit.detectors.swin import pad_before_shifting
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.hub_files import cap_timeouts

# The timm options with which each transformer family accepts images of any size.
_SWIN_OPTIONS = {"strict_img_size": False, "always_partition": True}
_VIT_OPTIONS = {"dynamic_img_size": True}
_DYNAMIC_SIZE_OPTIONS = {
    "swin_transformer": _SWIN_OPTIONS,
    "swin_transformer_v2": _SWIN_OPTIONS,
    "vision_transformer": _VIT_OPTIONS,
    "deit": _VIT_OPTIONS,
    "eva": _VIT_OPTIONS,
}
# For a detector that has both: the options that each option has no effect without.
_REQUIRED_OPTIONS = {
    "patch": ("foundation",),
    "frozen": ("foundation",),
    "weights": ("foundation", "frozen"),
    "adapted_blocks": ("adapter_rank",),
    "overlap": ("window",),
}


class Backbone(nn.Module):
    """A timm model that returns one feature map per level.

    It has random weights, and reads no file until `load_pretrained` is called.

    Args:
        name: The name of a model built into timm, with an optional weights tag.
        in_channels: The number of image channels. timm adapts pretrained RGB weights to it.
        levels: The maximum number of levels, from the finest. Deeper layers are removed.
        output_stride: Replace larger strides with dilation, if the model supports that. `strides`
            has the result.
        freeze_norm: Keep the running statistics of batch normalization fixed in training.
        drop_path: The stochastic depth rate, if the model supports it. `has_drop_path` has the
            result.

    Attributes:
        channels: The number of channels of each level.
        strides: The stride of each level.
        has_drop_path: Whether any of its layers uses stochastic depth.
        mean: The mean of each input channel that the pretrained weights expect.
        std: The corresponding standard deviations.

    Raises:
        EdgekitError: If timm has no such model, or the model cannot return feature maps.
    """

    def __init__(
        self,
        name: str,
        *,
        in_channels: int = RGB_CHANNELS,
        levels: int | None = None,
        output_stride: int | None = None,
        freeze_norm: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.name, self.in_channels, self.freeze_norm = name, in_channels, freeze_norm
        family = _get_model_family(name)
        options = {"in_chans": in_channels, **_DYNAMIC_SIZE_OPTIONS.get(family, {})}
        self._options = _resolve_options(name, options, levels, output_stride, drop_path)
        # VGG allocates its 120 M classifier weights even with features_only, so shrink them.
        classifier_options = {"mlp_ratio": 0.001} if family == "vgg" else {}
        self.features = _create_feature_extractor(name, **self._options, **classifier_options)
        pad_before_shifting(self.features)
        keep_depthwise_in_float32(self.features)
        self.channels: list[int] = self.features.feature_info.channels()
        self.strides: list[int] = self.features.feature_info.reduction()
        if family == "vgg" and output_stride:
            _dilate_vgg(self.features, output_stride)
            self.strides = [min(stride, output_stride) for stride in self.strides]
        self.mean = adapt_statistic(self.features.pretrained_cfg["mean"], in_channels)
        self.std = adapt_statistic(self.features.pretrained_cfg["std"], in_channels)
        self.has_drop_path = any(getattr(x, "drop_prob", 0) for x in self.features.modules())
        self._is_nhwc = getattr(self.features, "output_fmt", None) == "NHWC"
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized images (B, C, H, W) to maps (B, channels, H / stride, W / stride)."""
        levels = self.features(images)
        return [maps.permute(0, 3, 1, 2) for maps in levels] if self._is_nhwc else list(levels)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_norm:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def load_pretrained(self) -> None:
        """Load timm's weights for `name`, from the local cache or the Hugging Face Hub.

        Raises:
            EdgekitError: If the weights are not cached and cannot be downloaded.
        """

        def is_relevant(record: logging.LogRecord) -> bool:
            """Drop timm's warning about the weights of the removed classifier and layers."""
            return not record.getMessage().startswith("Unexpected keys")

        timm_logger = logging.getLogger("timm.models._builder")
        timm_logger.addFilter(is_relevant)
        try:
            with cap_timeouts():
                pretrained = _create_feature_extractor(self.name, pretrained=True, **self._options)
        except Exception as error:  # The Hub, its HTTP client and timm share no base class.
            raise EdgekitError(
                f"Cannot get the pretrained weights of {self.name!r} ({type(error).__name__}: "
                f"{str(error).partition('. ')[0][:200]}). Run once with a network connection, copy "
                "the Hugging Face cache from a machine that has them, or start from random "
                "weights with detector.pretrained=false."
            ) from None
        finally:
            timm_logger.removeFilter(is_relevant)
        self.features.load_state_dict(pretrained.state_dict())


class BackboneDetector(Detector):
    """A detector whose channels, normalization, padding and initial weights follow its backbone.

    Args:
        backbone: The feature extractor.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        margin: Whether `predict` adds a reflected margin around the image.
    """

    def __init__(self, backbone: Backbone, pretrained: bool, margin: bool = False) -> None:
        super().__init__()
        self.backbone, self.pretrained, self.has_margin = backbone, pretrained, margin
        self.in_channels, self.mean, self.std = backbone.in_channels, backbone.mean, backbone.std
        self.size_multiple = max(backbone.strides)

    @override
    def predict(self, images: Tensor) -> Tensor:
        """Predict with a reflected margin, since zero padding causes responses at the border."""
        if not self.has_margin:
            return super().predict(images)
        margin = self.size_multiple // 2
        padded = F.pad(images, [margin] * 4, mode="reflect")
        return super().predict(padded)[..., margin:-margin, margin:-margin]

    @override
    def load_pretrained(self) -> None:
        if self.pretrained:
            self.backbone.load_pretrained()

    @override
    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        return self.backbone.parameters() if self.pretrained else ()

    @override
    def find_ignored_options(self) -> dict[str, str]:
        options, backbone, reasons = self.get_init_arguments(), self.backbone, {}
        if options.get("drop_path") and not (backbone.has_drop_path or options.get("foundation")):
            reasons["drop_path"] = f"the backbone {backbone.name!r} has no stochastic depth"
        if (stride := options.get("output_stride")) and max(backbone.strides) > stride:
            reasons["output_stride"] = f"the backbone {backbone.name!r} cannot be dilated"
        parameters = inspect.signature(type(self).__init__).parameters
        for name in options.keys() & _REQUIRED_OPTIONS.keys():
            unset_names = [x for x in _REQUIRED_OPTIONS[name] if not options.get(x, True)]
            if unset_names and options[name] != parameters[name].default:
                reasons[name] = f"detector.{unset_names[0]} is not set"
        return reasons


def _get_model_family(name: str) -> str:
    """Return the timm module that defines `name`. Names not built into timm are rejected."""
    architecture, tag = split_model_name_tag(name)
    tagged_names = timm.list_pretrained(f"{architecture}.*") if timm.is_model(name) else []
    if not timm.is_model(name) or (tag and name not in tagged_names):
        hint = suggest_name(name, tagged_names or [*timm.list_models(), *timm.list_pretrained()])
        if len(hint) > 500:
            hint = "Use a name from timm.list_pretrained(), such as 'resnet18.a1_in1k'."
        raise EdgekitError(f"timm has no backbone named {name!r}. {hint}")
    return model_entrypoint(architecture).__module__.rpartition(".")[2]


def _resolve_options(
    name: str,
    required_options: dict[str, Any],
    levels: int | None,
    output_stride: int | None,
    drop_path: float,
) -> dict[str, Any]:
    """Return the timm arguments that the model supports, by building it on the meta device."""

    def probe_out_indices(options: dict[str, Any]) -> tuple[int, ...] | None:
        try:
            with torch.device("meta"):
                network: Any = timm.create_model(name, features_only=True, **options)
        except (TypeError, AssertionError, RuntimeError, ValueError, AttributeError):
            return None
        return tuple(network.feature_info.out_indices)

    options = dict(required_options)
    if drop_path and probe_out_indices(options | {"drop_path_rate": drop_path}):
        options["drop_path_rate"] = drop_path
    if output_stride and probe_out_indices(options | {"output_stride": output_stride}):
        options["output_stride"] = output_stride
    if not (out_indices := probe_out_indices(options)):
        raise EdgekitError(
            f"timm's {name!r} cannot return feature maps for images with {options['in_chans']} "
            "channels. Choose another backbone."
        )
    return options | {"out_indices": out_indices[:levels]}


def _create_feature_extractor(name: str, **options: Any) -> Any:
    network: Any = timm.create_model(name, features_only=True, **options)
    if type(network).__name__ in ("EfficientNetFeatures", "MobileNetV3Features"):
        # These classes keep and run the stages after the last requested level.
        del network.blocks[network.feature_info.get("stage")[-1] :]
    return network


def _dilate_vgg(features: nn.Module, output_stride: int) -> None:
    stride = 1
    for layer in features.children():
        if isinstance(layer, nn.MaxPool2d):
            stride *= 2
            if stride > output_stride:  # A 2 x 2 kernel would shift the map by half a cell.
                layer.kernel_size, layer.stride, layer.padding = 3, 1, 1
        elif isinstance(layer, nn.Conv2d) and stride > output_stride:
            layer.dilation = layer.padding = (stride // output_stride,) * 2
