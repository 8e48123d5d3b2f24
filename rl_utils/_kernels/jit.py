"""Numba helpers for the byte kernels."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rl_utils.compressed_array._compiling import helper, threaded_kernel

__all__ = ["LANE", "copy_bytes", "copy_short", "helper", "jit", "word_at"]

LANE = 32  # bytes that `copy_short` touches

# Kernels are compiled on first use. They release the GIL and start no threads, so they survive a fork.
jit = threaded_kernel


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic
def _word_at(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature.args[0], *args)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(array, types.intp), generate


@intrinsic
def _copy_bytes(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to = _address(context, builder, signature.args[0], args[0], args[1])
        origin = _address(context, builder, signature.args[2], args[2], args[3])
        cgutils.raw_memcpy(builder, to, origin, args[4], 1)
        return context.get_dummy_value()

    return types.void(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def _copy_short(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane = ir.VectorType(ir.IntType(8), LANE)
        to = builder.bitcast(_address(context, builder, signature.args[0], args[0], args[1]), lane.as_pointer())
        origin = builder.bitcast(_address(context, builder, signature.args[2], args[2], args[3]), lane.as_pointer())
        first = builder.insert_element(lane(None), builder.trunc(args[4], lane.element), ir.IntType(32)(0))
        counts = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE)(None))
        wanted = builder.icmp_signed("<", lane(list(range(LANE))), counts)
        builder.store(builder.select(wanted, builder.load(origin, align=1), builder.load(to, align=1)), to, align=1)
        return context.get_dummy_value()

    return types.void(target, types.intp, source, types.intp, types.intp), generate


# All three take contiguous uint8 arrays and check no bounds: the calling kernel must.
# word_at(array, index): the 8 bytes from any index, aligned or not.
word_at: Any = _word_at
# copy_bytes(target, target_index, source, source_index, count): memcpy. Numba's slice assignment is far slower.
copy_bytes: Any = _copy_bytes
# copy_short: the same for up to LANE bytes, with no branch to mispredict. Both arrays need LANE bytes of room.
copy_short: Any = _copy_short
