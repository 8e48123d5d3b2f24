"""Memory by its address, for the kernels. Nothing here checks any bounds: the calling kernel must.

A *word* is 8 bytes, held in a uint64 with the first byte lowest. Addresses are int64, and need not be aligned.
"""

import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir  # This comes with numba.
from numba import boolean, int64, uint64, void
from numba.core import cgutils
from numpy.typing import DTypeLike

from ..compiling import helper

_BYTE, _INT32, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
SPAN = 32  # bytes that the widest instructions take at once
_EIGHT_BYTES, _SPAN = ir.VectorType(_BYTE, 8), ir.VectorType(_BYTE, SPAN)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that take no memory until written, and return it when freed, which malloc's often do not."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY))
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} more bytes for compressed images") from error


def _instruction(signature: Any) -> Callable[..., Any]:
    """Turns a function that writes LLVM instructions into one that kernels can call, with that signature."""

    def decorate(write: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = write(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        @functools.wraps(write)  # Numba reads the names of the arguments from this function.
        def declare(*_: Any) -> Any:
            return signature, generate

        return numba.extending.intrinsic(declare)

    return decorate


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@_instruction(boolean(int64, int64, int64))
def same_bytes(builder: Any, one: Any, other: Any, count: Any) -> Any:
    kind = ir.FunctionType(_INT32, [_BYTE.as_pointer(), _BYTE.as_pointer(), _WORD])
    memcmp = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
    order = builder.call(memcmp, [_pointer(builder, one, _BYTE), _pointer(builder, other, _BYTE), count])
    return builder.icmp_signed("==", order, _INT32(0))


@_instruction(uint64(int64))
def load_word(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _WORD), align=1)


@_instruction(void(int64, uint64))
def store_word(builder: Any, address: Any, word: Any) -> None:
    builder.store(word, _pointer(builder, address, _WORD), align=1)


@_instruction(int64(int64))
def load_int32(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(_pointer(builder, address, _INT32), align=1), _WORD)


@_instruction(void(int64, int64))
def store_int32(builder: Any, address: Any, number: Any) -> None:
    builder.store(builder.trunc(number, _INT32), _pointer(builder, address, _INT32), align=1)


@_instruction(int64(int64))
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(_pointer(builder, address, _BYTE)), _WORD)


@_instruction(void(int64, int64))
def store_byte(builder: Any, address: Any, number: Any) -> None:
    builder.store(builder.trunc(number, _BYTE), _pointer(builder, address, _BYTE))


@_instruction(void(int64, int64, int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, target, _BYTE), _pointer(builder, source, _BYTE), count, 1)


@_instruction(void(int64, int64, int64))
def move_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    """`copy_bytes`, for ranges that may overlap."""
    cgutils.raw_memmove(builder, _pointer(builder, target, _BYTE), _pointer(builder, source, _BYTE), count, 1)


@_instruction(void(int64, int64, int64))
def copy_short(builder: Any, target: Any, source: Any, count: Any) -> None:
    """`copy_bytes` for up to SPAN bytes, with no branch to mispredict. It touches SPAN bytes at both addresses."""
    to, origin = _pointer(builder, target, _SPAN), _pointer(builder, source, _SPAN)
    first = builder.insert_element(_SPAN(None), builder.trunc(count, _BYTE), _INT32(0))
    counts = builder.shuffle_vector(first, first, ir.VectorType(_INT32, SPAN)(None))
    wanted = builder.icmp_signed("<", _SPAN(list(range(SPAN))), counts)
    builder.store(builder.select(wanted, builder.load(origin, align=1), builder.load(to, align=1)), to, align=1)


@helper
def put_number(at: int, number: int) -> int:
    """Write a varint, which has 7 bits a byte with the low bits first, and return the address after it."""
    while number >= 128:
        store_byte(at, number | 128)
        number >>= 7
        at += 1
    store_byte(at, number)
    return at + 1


@_instruction(void(int64))
def prefetch(builder: Any, address: Any) -> None:
    """Have the processor start to fetch that byte, without waiting for it. A wrong address does no harm."""
    pointer = _pointer(builder, address, _BYTE)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(function, [pointer, _INT32(0), _INT32(3), _INT32(1)])  # for reading, into all caches, as data


@_instruction(int64(uint64))
def nonzero_bytes(builder: Any, word: Any) -> Any:
    """A mask whose bit i tells whether byte i is not zero."""
    differs = builder.icmp_unsigned("!=", builder.bitcast(word, _EIGHT_BYTES), _EIGHT_BYTES(None))
    return builder.zext(builder.bitcast(differs, _BYTE), _WORD)


@_instruction(void(int64, int64, int64))
def pick_bytes(builder: Any, target: Any, source: Any, choices: Any) -> None:
    """target[i] = source[choices[i]] for 16 bytes, where a choice of 8 gives 0. It compiles to one shuffle."""
    words, sixteen = ir.VectorType(_WORD, 2), ir.VectorType(_BYTE, 16)

    def widened(address: Any) -> Any:
        word = builder.load(_pointer(builder, address, _WORD), align=1)
        return builder.bitcast(builder.insert_element(words(None), word, _INT32(0)), sixteen)

    values, places = widened(source), builder.load(_pointer(builder, choices, sixteen), align=1)
    picked = sixteen(None)
    for at in map(_INT32, range(16)):
        value = builder.extract_element(values, builder.extract_element(places, at))
        picked = builder.insert_element(picked, value, at)
    builder.store(picked, _pointer(builder, target, sixteen), align=1)


@_instruction(int64(uint64))
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@_instruction(void(int64, int64, int64, int64, int64))
def combine_spans(builder: Any, target: Any, first: Any, second: Any, third: Any, fourth: Any) -> None:
    """target = first + second + third - fourth, for the SPAN bytes at each of these addresses, modulo 256."""
    a, b, c, d = (builder.load(_pointer(builder, at, _SPAN), align=1) for at in (first, second, third, fourth))
    builder.store(builder.add(builder.sub(builder.add(a, c), d), b), _pointer(builder, target, _SPAN), align=1)


@_instruction(void(int64, int64, int64))
def add_spans(builder: Any, target: Any, first: Any, second: Any) -> None:
    a, b = (builder.load(_pointer(builder, at, _SPAN), align=1) for at in (first, second))
    builder.store(builder.add(a, b), _pointer(builder, target, _SPAN), align=1)


@_instruction(int64(int64, int64))
def accumulate_span(builder: Any, address: Any, start: Any) -> Any:
    """Replace each of SPAN bytes by the sum of `start`, itself and those before it, modulo 256. Returns the last."""
    pointer, indices = _pointer(builder, address, _SPAN), ir.VectorType(_INT32, SPAN)
    sums = builder.load(pointer, align=1)
    for distance in (1, 2, 4, 8, 16):  # Each step doubles the number of bytes that are in each sum.
        shifted = indices([byte - distance if byte >= distance else SPAN for byte in range(SPAN)])
        sums = builder.add(sums, builder.shuffle_vector(sums, _SPAN(None), shifted))
    starts = builder.insert_element(_SPAN(None), builder.trunc(start, _BYTE), _INT32(0))
    builder.store(builder.add(sums, builder.shuffle_vector(starts, starts, indices(None))), pointer, align=1)
    return builder.add(start, builder.zext(builder.extract_element(sums, _INT32(SPAN - 1)), _WORD))


@_instruction(int64(int64, int64))
def differentiate_span(builder: Any, address: Any, before: Any) -> Any:
    """Subtract from each of SPAN bytes the one to its left, and from the first `before`. Returns the old last one."""
    pointer = _pointer(builder, address, _SPAN)
    span = builder.load(pointer, align=1)
    first = builder.insert_element(_SPAN(None), builder.trunc(before, _BYTE), _INT32(0))
    left = builder.shuffle_vector(span, first, ir.VectorType(_INT32, SPAN)([SPAN, *range(SPAN - 1)]))
    builder.store(builder.sub(span, left), pointer, align=1)
    return builder.zext(builder.extract_element(span, _INT32(SPAN - 1)), _WORD)


@_instruction(int64(int64, int64))
def count_in_span(builder: Any, address: Any, length: Any) -> Any:
    """How many of the first `length` bytes, and of at most SPAN, are not zero."""
    differs = builder.icmp_unsigned("!=", builder.load(_pointer(builder, address, _SPAN), align=1), _SPAN(None))
    length = builder.select(builder.icmp_signed("<", length, _WORD(SPAN)), length, _WORD(SPAN))
    mask = builder.zext(builder.bitcast(differs, _INT32), _WORD)
    return builder.ctpop(builder.shl(mask, builder.sub(_WORD(64), length)))


@_instruction(int64(int64, int64))
def bits_between(builder: Any, first: Any, second: Any) -> Any:
    """About how many bits the differences of two spans take: 4 for each that is not zero, and 1 for each doubling."""
    a, b = (builder.load(_pointer(builder, at, _SPAN), align=1) for at in (first, second))
    up, down = builder.sub(a, b), builder.sub(b, a)
    sizes = builder.select(builder.icmp_unsigned("<", up, down), up, down)
    bits = builder.select(builder.icmp_unsigned("!=", sizes, _SPAN(None)), _SPAN([4] * SPAN), _SPAN(None))
    for limit in (1, 3, 7, 15, 31):
        bits = builder.add(bits, builder.zext(builder.icmp_unsigned(">", sizes, _SPAN([limit] * SPAN)), _SPAN))
    wide = ir.VectorType(_INT32, SPAN)
    total = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_INT32, [wide]), f"llvm.vector.reduce.add.v{SPAN}i32"
    )
    return builder.zext(builder.call(total, [builder.zext(bits, wide)]), _WORD)


def _address_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _WORD)

    return int64(array), generate


address_of: Any = numba.extending.intrinsic(_address_of)
"""The address of an array's first item. Use it only on a kernel's arguments: numba frees an array that the kernel
made itself after the last line that names it, whoever still has its address."""
