"""Operations that LLVM does not derive from numba code, written in its portable instructions.

The intrinsics can be called only from a kernel. The other functions emit code for an intrinsic.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

VECTOR_LENGTH = 16
"""The number of array elements in one vector load."""

# Callers omit an intrinsic's first parameter, which numba's annotations do not express.
intrinsic: Callable[[Callable], Callable[..., Any]] = extending.intrinsic


@intrinsic
def select_value(_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Compute `if_true if condition else if_false` without a branch.

    LLVM otherwise emits a branch, which is slower when `condition` is unpredictable.
    """

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> ir.Value:
        result = builder.select(*arguments)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return if_true(types.boolean, if_true, if_true), generate_code


@intrinsic
def find_first_minimum(_context: Any, values: Any, stop: Any) -> Any:
    """Return the first index of the minimum of the integer array `values[:stop]`, as uint32.

    `stop` is positive, and is rounded up to a multiple of `VECTOR_LENGTH`.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> ir.Value:
        int32, int64 = ir.IntType(32), ir.IntType(64)
        first_vector = load_vector(context, builder, values, arguments[0], int64(0))
        minima = cgutils.alloca_once_value(builder, first_vector)
        starts = cgutils.alloca_once_value(builder, broadcast(builder, int32(0)))
        step = int64(VECTOR_LENGTH)
        with cgutils.for_range_slice(builder, step, arguments[1], step) as (start, _):
            vector = load_vector(context, builder, values, arguments[0], start)
            is_less = builder.icmp_signed("<", vector, builder.load(minima))
            new_starts = broadcast(builder, builder.trunc(start, int32))
            builder.store(builder.select(is_less, new_starts, builder.load(starts)), starts)
            builder.store(select_vector(builder, "<", vector, builder.load(minima)), minima)
        minimum = broadcast(builder, reduce_vector(builder, "smin", builder.load(minima)))
        lanes = ir.VectorType(int32, VECTOR_LENGTH)([*map(int32, range(VECTOR_LENGTH))])
        indices = builder.select(
            builder.icmp_signed("==", builder.load(minima), minimum),
            builder.add(builder.load(starts), lanes),
            broadcast(builder, int32(-1)),
        )
        return reduce_vector(builder, "umin", indices)

    return types.uint32(values, types.int64), generate_code


def load_vector(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> ir.Value:
    """Emit a load of `VECTOR_LENGTH` elements of a contiguous `array`, from the index `start`."""
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), VECTOR_LENGTH)
    address = builder.bitcast(builder.gep(data, [start]), vector_type.as_pointer())
    return builder.load(address, align=1)


def broadcast(builder: Any, value: ir.Value, length: int = VECTOR_LENGTH) -> ir.Value:
    """Emit a vector of `length` copies of the scalar `value`."""
    vector = ir.VectorType(value.type, length)(None)
    for lane in range(length):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


def select_vector(builder: Any, operator: str, left: ir.Value, right: ir.Value) -> ir.Value:
    """Emit the elementwise minimum, if `operator` is "<", or maximum, if it is ">"."""
    return builder.select(builder.icmp_signed(operator, left, right), left, right)


def convert_to_bit_mask(builder: Any, conditions: ir.Value) -> ir.Value:
    """Emit a 64-bit integer whose bit i is element i of the boolean vector `conditions`."""
    return builder.zext(builder.bitcast(conditions, ir.IntType(VECTOR_LENGTH)), ir.IntType(64))


def reduce_vector(builder: Any, operation: str, vector: ir.Value) -> ir.Value:
    """Emit the reduction of an integer `vector` to a scalar by `operation`, such as "smin"."""
    element_type, length = vector.type.element, vector.type.count
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(element_type, [vector.type]),
        f"llvm.vector.reduce.{operation}.v{length}{element_type}",
    )
    return builder.call(function, [vector])
