"""YAML 1.2, in which `1e-4` is a number and a duplicate key is an error."""

import io
from typing import Any

from ruamel.yaml import YAML, SafeConstructor, YAMLError, events

from edgekit.errors import EdgekitError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000


class _PlainDataConstructor(SafeConstructor):
    """Reads timestamps as strings, because in a recipe they are names of runs or directories."""


_PlainDataConstructor.add_constructor(
    "tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str
)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse `text` into plain data.

    Args:
        text: A YAML document.
        origin: Its file or key, for error messages.

    Raises:
        EdgekitError: If it is malformed, has a tag that constructs a Python object, or exceeds
            `MAX_DEPTH` or `MAX_VALUES`.
    """
    try:
        _check_size(text, origin)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _PlainDataConstructor
        return yaml.load(text)
    except EdgekitError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        position = getattr(error, "problem_mark", None)
        line = f", line {position.line + 1}" if position else ""
        problem = getattr(error, "problem", None) or error
        raise EdgekitError(f"{origin}{line} is not valid YAML: {problem}.") from None


def dump_yaml(data: Any) -> str:
    """Serialize plain data as block-style YAML, preserving the order of keys."""
    buffer = io.StringIO()
    YAML().dump(data, buffer)
    return buffer.getvalue()


def _check_size(text: str, origin: str) -> None:
    """Reject deep nesting and exponential alias expansion, before any value is constructed."""
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = MAX_VALUES  # A recursive alias has infinite size.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        is_alias = isinstance(event, events.AliasEvent)
        value_count += anchor_sizes.get(event.anchor, 1) if is_alias else 1
        if len(open_collections) > MAX_DEPTH or value_count > MAX_VALUES:
            raise EdgekitError(
                f"{origin} is over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values."
            )
