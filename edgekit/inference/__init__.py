"""Running trained models: prediction, evaluation and export."""
