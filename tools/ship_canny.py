"""Write the `canny` model, which holds no weights, with its best threshold on BSDS500's val split.

Usage: python tools/ship_canny.py BSDS500_DIRECTORY
"""

import sys
from dataclasses import replace
from pathlib import Path

from edgekit.detectors.canny import Canny
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model

OUTPUT_PATH = Path(__file__).parents[1] / "edgekit" / "models" / "canny.ckpt"


def write_model(data_root: str) -> None:
    config = Model(Canny()).get_config(trained_on=["nothing; its threshold is from bsds500: val"])
    checkpoint = Checkpoint(config, {}, {"data": {"name": "bsds500", "root": "data/BSDS500"}})
    validation_data = {"name": "bsds500", "root": data_root, "report_split": "val"}
    result = evaluate_checkpoint(replace(checkpoint, recipe={"data": validation_data}), "cpu")
    threshold = round(result.find_best_point("crisp")["threshold"], 2)
    checkpoint.with_config(threshold=threshold).save(OUTPUT_PATH)
    print(f"Crisp ODS {result.scores('crisp')['ods']:.3f} at threshold {threshold}")


if __name__ == "__main__":
    write_model(sys.argv[1])
