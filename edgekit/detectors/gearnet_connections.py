"""The connection pattern of GearNet's encoders: the input levels of each transition node."""

from collections.abc import Sequence

from pydantic import PositiveInt

from edgekit.errors import EdgekitError

type EncoderSpec = PositiveInt | tuple[tuple[PositiveInt, ...], ...]
"""The number of consecutive input levels per node, or each node's 1-based input levels."""


def build_connections(encoders: Sequence[EncoderSpec], level_count: int) -> list[list[list[int]]]:
    """Expand encoder specifications into explicit input levels.

    Args:
        encoders: One specification per encoder.
        level_count: The number of input levels of the first encoder.

    Returns:
        For each encoder and each of its nodes, 0-based indices into the previous encoder's outputs.

    Raises:
        EdgekitError: If an encoder has no node, a node has invalid inputs, or a level is unused.

    >>> build_connections([3, 2], level_count=4)
    [[[0, 1, 2], [1, 2, 3], [2, 3]], [[0, 1], [1, 2]]]
    """
    connections = []
    for number, encoder in enumerate(encoders, 1):
        if isinstance(encoder, int):
            node_count = level_count if encoder == 1 else level_count - 1
            nodes = [
                list(range(index, min(index + encoder, level_count))) for index in range(node_count)
            ]
        else:
            nodes = [sorted({level - 1 for level in node}) for node in encoder]
        _validate_nodes(nodes, level_count, f"detector.encoders: encoder {number}")
        connections.append(nodes)
        level_count = len(nodes)
    return connections


def _validate_nodes(nodes: list[list[int]], level_count: int, error_prefix: str) -> None:
    if not nodes:
        raise EdgekitError(
            f"{error_prefix} has no nodes. Use fewer encoders, or a backbone with more levels."
        )
    for index, input_levels in enumerate(nodes):
        if input_levels[:1] != [index] or input_levels[-1] >= level_count:
            raise EdgekitError(
                f"{error_prefix} has {level_count} input levels. Its node {index + 1} must read "
                f"level {index + 1} and may read deeper levels, got "
                f"{[level + 1 for level in input_levels]}."
            )
    if unused_levels := set(range(level_count)).difference(*nodes):
        raise EdgekitError(
            f"{error_prefix} does not use level {min(unused_levels) + 1} of {level_count}. "
            "Add it to a node's input levels."
        )
