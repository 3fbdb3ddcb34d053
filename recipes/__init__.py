"""The recipes that ship with edgekit, as YAML files."""
