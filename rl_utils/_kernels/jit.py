"""Numba helpers for the byte kernels."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rl_utils.compressed_array._compiling import threaded_kernel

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


# Both take contiguous uint8 arrays and check no bounds: the calling kernel must.
# word_at(array, index): the 8 bytes from any index, aligned or not.
word_at: Any = _word_at
# copy_bytes(target, target_index, source, source_index, count): memcpy. Numba's slice assignment is far slower.
copy_bytes: Any = _copy_bytes
