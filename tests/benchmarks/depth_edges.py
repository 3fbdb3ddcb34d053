"""Fine-tune `default` on generated scenes whose edges are only in depth, and check its export.

Run `python -m tests.benchmarks.depth_edges DIRECTORY [KEY=VALUE ...]`. It takes a few minutes.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import edgekit
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.inference.export import export_checkpoint
from edgekit.models.checkpoint import Checkpoint
from edgekit.training import train
from tests.rgbd import write_scenes


def measure_export_errors(checkpoint_path: Path, root: Path) -> dict[str, float]:
    """Return the export's largest differences from the checkpoint, on the test images."""
    export_path = checkpoint_path.with_suffix(".onnx")
    export_checkpoint(Checkpoint.open(checkpoint_path), export_path)
    model, exported = edgekit.load(checkpoint_path), edgekit.load(export_path)
    session = onnxruntime.InferenceSession(export_path)
    low, high = np.array(json.loads(session.get_modelmeta().custom_metadata_map["band_ranges"])).T
    errors = []
    for path in (root / "images/test").iterdir():
        values = np.dstack([Image.open(path), Image.open(root / "depth/test" / path.name)])
        scaled = np.float32(((values - low) / (high - low)).clip(0, 1))
        (maps,) = session.run(None, {"images": scaled.transpose(2, 0, 1)[None]})
        errors.append(np.abs([exported(path), maps[0, 0]] - model(path)).max(axis=(1, 2)))
    return dict(zip(("edgekit.load", "onnxruntime"), np.max(errors, axis=0).tolist(), strict=True))


def main(directory: str, *overrides: str) -> None:
    root = Path(directory)
    write_scenes(root, 192, train=60, val=8, test=20)
    data_overrides = [f"data.root={root}", "data.extra_bands=depth"]
    short_run = ["data.crop=96", "trainer.max_steps=120"]
    run = train("default/finetune", [*data_overrides, *short_run, *overrides], root / "run")
    assert run.result
    print("With depth:", run.result.serialize_scores(), flush=True)
    print("Export errors:", measure_export_errors(run.folder / "best.ckpt", root), flush=True)
    default = Checkpoint.open("default")
    rgb_model = Checkpoint(
        default.config, default.weights, {"data": {"name": "folder", "root": str(root)}}
    )
    print("`default` on the colors:", evaluate_checkpoint(rgb_model).serialize_scores())


if __name__ == "__main__":
    main(*sys.argv[1:])
