"""Building the callbacks and loggers that a recipe names."""

import inspect
from typing import Any

from edgekit.config.base import ComponentConfig
from edgekit.errors import EdgekitError
from edgekit.registry import Registry


def build_plugin(
    config: ComponentConfig, registry: Registry, base_class: type, **defaults: Any
) -> Any:
    """Instantiate the callback or logger that `config` names.

    Args:
        config: The name and the constructor arguments.
        registry: The registry in which to look up the name.
        base_class: The Lightning class from which the plugin must derive.
        **defaults: Passed to a constructor that accepts them, unless `config` sets them.

    Raises:
        EdgekitError: If the class has another base class, or its constructor fails.
    """
    plugin_class = registry.load(config.name)
    if not issubclass(plugin_class, base_class):
        raise EdgekitError(
            f"The {registry.component_name} {config.name!r} is not a Lightning "
            f"{base_class.__name__}."
        )
    parameters = inspect.signature(plugin_class).parameters
    options = {key: value for key, value in defaults.items() if key in parameters} | config.options
    try:
        return ComponentConfig(name=config.name, **options).build(registry)
    except EdgekitError:
        raise
    except Exception as error:  # Lightning raises many types for bad arguments or missing packages.
        raise EdgekitError(f"The {registry.component_name} {config.name!r}: {error}") from error
