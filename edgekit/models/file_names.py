"""The names of a model's files in a run directory, and in a published directory or repository."""

BEST_FILE, LAST_FILE = "best.ckpt", "last.ckpt"
MODEL_FILE, CARD_FILE = "model.ckpt", "README.md"
