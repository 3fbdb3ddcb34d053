"""Loading of recipes, which describe a whole experiment as data."""

from edgekit.config.recipe import Recipe
from edgekit.recipe.loading import apply_model_overrides, list_recipe_files, load_recipe

__all__ = ["Recipe", "apply_model_overrides", "list_recipe_files", "load_recipe"]
