"""The training input pipeline: samples, augmentation, batches and the DataModule."""
