"""Building an ONNX graph whose structure and constants depend on a model's weights.

The `onnx` package is not part of the light install, and importing it takes longer than a
prediction. So this module writes the few Protocol Buffers messages that a graph needs. The field
numbers are those of `onnx.proto`, and a test reads the result back with that package.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Value = str | NDArray | np.generic
"""The name of a graph input or a node's output, or a constant."""
type Attribute = int | float | str | Sequence[int]

CONTRIB_DOMAIN = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""

_IR_VERSION = 10
_OPSET_VERSIONS = {"": 18, CONTRIB_DOMAIN: 1}
_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7}
_MAX_INLINE_BYTES = 1024  # Shape inference cannot read external constants, such as a target shape.


class GraphBuilder:
    """Collects the nodes and constants of a graph with float32 inputs and outputs.

    Attributes:
        external_data: The large constants by file name, for `open_session`.
    """

    def __init__(self) -> None:
        self.external_data: dict[str, NDArray] = {}
        self._fields: list[bytes] = []

    def add_input(self, name: str, shape: Sequence[int | str]) -> str:
        """Declare an input, and return `name`. A string in `shape` names a dynamic axis."""
        axes = (_encode(1, _encode(2 if isinstance(size, str) else 1, size)) for size in shape)
        self._fields.append(_encode(11, _encode_value_info(name, _encode(2, b"".join(axes)))))
        return name

    def add_node(self, operator: str, *inputs: Value, **attributes: Attribute) -> str:
        """Append a node with one output, and return the name of that output.

        Args:
            operator: An operator's name, after its domain and a dot if that is not the default.
            *inputs: The node's inputs. An empty string omits an optional one.
            **attributes: The node's attributes.
        """
        domain, _, operator = operator.rpartition(".")
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{operator}_{len(self._fields)}"
        node = [_encode(1, name) for name in names]
        node += _encode(2, output), _encode(4, operator), _encode(7, domain)
        node += (_encode(5, _encode_attribute(*item)) for item in attributes.items())
        self._fields.append(_encode(1, b"".join(node)))
        return output

    def rename_value(self, value: str, name: str) -> None:
        """Make `value` also available as `name`."""
        self._fields.append(
            _encode(1, _encode(1, value) + _encode(2, name) + _encode(4, "Identity"))
        )

    def serialize(self, outputs: Sequence[str] = ()) -> bytes:
        """Return the serialized ONNX model that computes `outputs`.

        Protocol Buffers merges concatenated messages, so appending the result to another
        serialized model adds the nodes to that model's graph.
        """
        graph = [*self._fields, _encode(2, "edgekit")]
        graph += (_encode(12, _encode_value_info(name)) for name in outputs)
        opsets = (
            _encode(8, _encode(1, domain) + _encode(2, version))
            for domain, version in _OPSET_VERSIONS.items()
        )
        return b"".join([_encode(1, _IR_VERSION), _encode(7, b"".join(graph)), *opsets])

    def _add_constant(self, value: NDArray | np.generic) -> str:
        name, array = f"constant_{len(self._fields)}", np.asarray(value, order="C")
        tensor = [_encode(1, size) for size in array.shape]
        tensor += _encode(2, _ELEMENT_TYPES[array.dtype.name]), _encode(8, name)
        if array.nbytes <= _MAX_INLINE_BYTES:
            tensor.append(_encode(9, array.tobytes()))
        else:
            self.external_data[name] = array.reshape(-1)
            tensor += _encode(13, _encode(1, "location") + _encode(2, name)), _encode(14, 1)
        self._fields.append(_encode(5, b"".join(tensor)))
        return name


def _encode_value_info(name: str, shape_field: bytes = b"") -> bytes:
    tensor_type = _encode(1, _ELEMENT_TYPES["float32"]) + shape_field
    return _encode(1, name) + _encode(2, _encode(1, tensor_type))


def _encode_attribute(name: str, value: Attribute) -> bytes:
    """Encode an `AttributeProto`: its name, its value, and the code of the value's type."""
    match value:
        case float():
            field, type_code = _encode(2, value), 1
        case int():
            field, type_code = _encode(3, value), 2
        case str():
            field, type_code = _encode(4, value), 3
        case _:
            field, type_code = b"".join(_encode(8, item) for item in value), 7
    return _encode(1, name) + field + _encode(20, type_code)


def _encode(field_number: int, value: int | float | str | bytes) -> bytes:
    """Encode one field: a tag with its number and wire type, and then its value."""
    if isinstance(value, int):
        return _encode_varint(field_number << 3) + _encode_varint(value % 2**64)
    if isinstance(value, float):
        return _encode_varint(field_number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
