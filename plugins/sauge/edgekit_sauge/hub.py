"""SAUGE's frozen models, in the format of the transformers library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, override

import torch

from edgekit import EdgekitError
from edgekit.detectors.hub import HubModel

# The (width, revision) of each model. With the width, a detector is built without a download.
_MODEL_SPECS = {
    "sam-vit-base": (768, "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f"),
    "sam-vit-large": (1024, "6851e0441005b0fb96f2cc4dfac472f3d1b14af1"),
    "dinov2-small": (384, "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "dinov2-base": (768, "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
}


@dataclass(frozen=True, kw_only=True)
class TransformersModel(HubModel):
    """A SAM or DINOv2 whose image encoder has `width` channels."""

    width: int

    files = ("config.json", "model.safetensors")

    @classmethod
    def from_name(cls, name: str, directory: Path | None) -> Self:
        """Describe the model `name`, with its files in `directory` or else on the Hub."""
        width, revision = _MODEL_SPECS[name]
        return cls(f"facebook/{name}", revision, directory, width=width)

    @override
    def read(self, directory: Path, device: torch.device) -> torch.nn.Module:
        from transformers import AutoModel  # Imported lazily, because the import is slow.

        model = AutoModel.from_pretrained(
            directory, dtype=torch.float32, local_files_only=True, trust_remote_code=False
        )
        hidden_size = getattr(model.config, "vision_config", model.config).hidden_size
        if model.config.model_type not in self.repository or hidden_size != self.width:
            raise EdgekitError(
                f"The model in {directory} is not {self.repository}: it is a "
                f"{model.config.model_type} of width {hidden_size}. Set `detector.foundation` and "
                "`detector.weights` to the same model."
            )
        return model
