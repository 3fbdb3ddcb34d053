"""A user's script: `python user_trainer.py OUTPUT_DIRECTORY DEVICES trainer|train`."""

import json
import sys
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from edgekit.training import AttachHead, DataModule, DetectorModule, train

SMALL = ["data.size=32", "data.train=12", "data.val=5", "data.test=3", "data.crop=24"]


def main(output_directory, devices, mode):
    output_directory, devices = Path(output_directory), int(devices)
    overrides = [*SMALL, f"data.batch_size={4 // devices}", "trainer.check_val_every_n_epoch=1"]
    monitor = {"monitor": "val/crisp/ods", "mode": "max"}
    arguments = {
        "callbacks": [
            EarlyStopping(**monitor, patience=2, min_delta=1),
            ModelCheckpoint(output_directory / "stock", "top", **monitor),
            LearningRateMonitor("step"),
        ],
        "logger": [
            CSVLogger(output_directory, "csv", 0),
            TensorBoardLogger(output_directory, "board", 0),
        ],
        "max_epochs": 4,
        "log_every_n_steps": 1,
        "accelerator": "cpu",
        "devices": devices,
    }
    if mode == "train":
        train("quickstart", overrides, output_directory / "run", **arguments)
        return
    arguments["callbacks"].append(AttachHead())
    module = DetectorModule.from_recipe("quickstart", overrides)
    data = DataModule.from_recipe("quickstart", overrides)
    trainer = Trainer(**arguments)
    trainer.fit(module, data)
    module.save(output_directory / "mine.ckpt")
    (scores,) = trainer.test(module, data)
    if trainer.is_global_zero:
        (output_directory / "test.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
