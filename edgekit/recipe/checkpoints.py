"""Opening the checkpoints that a recipe refers to."""

from edgekit.config.base import ComponentConfig
from edgekit.config.recipe import DistillConfig, Recipe
from edgekit.models.checkpoint import Checkpoint


def load_initial_checkpoint(recipe: Recipe) -> Checkpoint | None:
    """Open `recipe.init`, with the recipe's detector options and prediction settings."""
    if not recipe.init:
        return None
    checkpoint = Checkpoint.open(recipe.init)
    # `detector.in_channels` describes the model to train, to which the weights are then adapted.
    options = {key: x for key, x in recipe.detector.to_dict().items() if key != "in_channels"}
    return checkpoint.with_config(detector=ComponentConfig(**options), predict=recipe.predict)


def load_teacher(distill: DistillConfig) -> Checkpoint:
    """Open `distill.teacher`, with the detector options and prediction settings of `distill`."""
    teacher = Checkpoint.open(distill.teacher)
    detector = ComponentConfig(**teacher.config.detector.to_dict() | distill.detector)
    return teacher.with_config(detector=detector, predict=distill.predict or teacher.config.predict)
