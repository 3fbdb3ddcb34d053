"""Schemas of recipes, models and tasks, as plain data. This package performs no I/O."""
