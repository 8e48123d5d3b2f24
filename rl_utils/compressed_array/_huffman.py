"""Entropy coding of a stream of bytes, with the best of a fixed family of Huffman codes.

The codes are fixed because a frame's residuals are only about a kilobyte. A code made to measure would have to be
stored with them, and its decoding table built for every read, and that costs more than it gains. The codes are part of
the saved form, so they are made with whole numbers only, and must never change.

A coded stream is its number of symbols; then, unless that is 0, the number of its code, the sizes of four *lanes*, and
the lanes. Each lane has a quarter of the symbols, so that the processor can decode four at a time. Low bits go first.
"""

import functools
import heapq
import math
from itertools import pairwise, product

import numpy as np

from ._memory import address_of, load_byte, load_word, store_byte, store_word
from .compiling import helper

MAX_BITS = 12  # in a code word
_LANES = 4


def _residual_weights(scale: int, power: int) -> list[int]:
    """Bytes that are small as signed numbers, and never zero, with a heavy tail for the edges of objects."""
    sizes = [min(byte, 256 - byte) for byte in range(256)]
    return [2**200 // (scale + size - 1) ** power if size else 0 for size in sizes]


def _mask_weights(after_zero: int, after_one: int) -> list[int]:
    """Bytes whose bits come in runs. The arguments are the chance of a 1, in 64ths, after a 0 and after a 1."""
    weights = []
    for byte in range(256):
        bits = [byte >> position & 1 for position in range(8)]
        weight = after_zero if bits[0] else 64 - after_one  # The first bit has the chances of the long run.
        for before, bit in pairwise(bits):
            chance_of_one = after_one if before else after_zero
            weight *= chance_of_one if bit else 64 - chance_of_one
        weights.append(weight)
    return weights


def _code_lengths(weights: list[int]) -> list[int]:
    """Huffman's algorithm. Rare symbols are made more likely, until no code word is longer than MAX_BITS."""
    floor = sum(weights) >> MAX_BITS
    while True:
        lengths = [0] * 256
        trees = [(max(weight, floor), [symbol]) for symbol, weight in enumerate(weights)]
        heapq.heapify(trees)
        while len(trees) > 1:
            (first_weight, first), (second_weight, second) = heapq.heappop(trees), heapq.heappop(trees)
            for symbol in first + second:
                lengths[symbol] += 1
            heapq.heappush(trees, (first_weight + second_weight, first + second))
        if max(lengths) <= MAX_BITS:
            return lengths
        floor += floor // 8


@functools.cache
def tables() -> tuple[np.ndarray, np.ndarray]:
    """For each code: each symbol's `word << 8 | length`, and `symbol << 8 | length` for any next MAX_BITS bits."""
    family = [_residual_weights(scale, power) for scale, power in product((1, 2, 4, 8, 16, 48), (2, 3, 6))]
    family += [_mask_weights(*chances) for chances in product((1, 3, 8, 20, 40), (16, 32, 44, 54))]
    family += [_mask_weights(56, 62), [1] * 256]
    encoding = np.zeros((len(family), 256), np.int32)
    decoding = np.zeros((len(family), 1 << MAX_BITS), np.uint16)
    for code, weights in enumerate(family):
        # The code is canonical: shorter words come first, and each takes the next share of the 2**MAX_BITS patterns.
        taken = 0
        for length, symbol in sorted(zip(_code_lengths(weights), range(256), strict=True)):
            word = int(f"{taken:0{MAX_BITS}b}"[:length][::-1], 2)
            encoding[code, symbol] = word << 8 | length
            decoding[code, word :: 1 << length] = symbol << 8 | length
            taken += 1 << (MAX_BITS - length)
    return encoding, decoding


def worst_case(symbols: int) -> int:
    """The most bytes that `encode` writes. One of the codes takes 8 bits for every symbol, and the best is chosen."""
    return symbols + math.ceil(_LANES * 7 / 8) + 5 * (_LANES + 1) + 1 + 8


@helper
def _put_number(at: int, number: int) -> int:
    """Write a number 7 bits a byte, low bits first, and return the address after it."""
    while number >= 128:
        store_byte(at, number | 128)
        number >>= 7
        at += 1
    store_byte(at, number)
    return at + 1


@helper
def _get_number(at: int, last: int) -> tuple[int, int]:
    """The reverse. It reads nothing past the address `last`."""
    number = 0
    for shift in range(0, 35, 7):
        byte = load_byte(min(at, last))
        number |= (byte & 127) << shift
        at += 1
        if byte < 128:
            break
    return number, at


@helper
def _lane_length(count: int) -> int:
    """Symbols in a lane: a multiple of 4, since that many are decoded from one word. The last lanes may have fewer."""
    return (count + 15) // 16 * 4


@helper
def encode(encoding: np.ndarray, histogram: np.ndarray, symbols: int, count: int, out: int) -> int:
    """Code the `count` bytes at `symbols`, and return the address after them. `histogram` is scratch: 256 int64."""
    out = _put_number(out, count)
    if count == 0:
        return out
    histogram[:] = 0
    for at in range(symbols, symbols + count):
        histogram[load_byte(at)] += 1
    best, fewest_bits = 0, MAX_BITS * count + 1
    for code in range(len(encoding)):
        bits = 0
        for symbol in range(256):
            bits += histogram[symbol] * (encoding[code, symbol] & 255)
        if bits < fewest_bits:
            best, fewest_bits = code, bits
    words, length = encoding[best], _lane_length(count)

    out = _put_number(out, best)
    for lane in range(_LANES):
        bits = 0
        for at in range(symbols + lane * length, symbols + min((lane + 1) * length, count)):
            bits += words[load_byte(at)] & 255
        out = _put_number(out, (bits + 7) // 8)
    for lane in range(_LANES):
        waiting, bits = 0, 0  # the bits that do not fill a byte yet, and how many they are
        for at in range(symbols + lane * length, symbols + min((lane + 1) * length, count)):
            entry = words[load_byte(at)]
            waiting |= (entry >> 8) << bits
            bits += entry & 255
            store_word(out, np.uint64(waiting))
            out += bits >> 3
            waiting >>= bits & ~7
            bits &= 7
        out += bits > 0
    return out


@helper
def _decode_four(table: int, start: int, bit: int, last: int, out: int) -> int:
    """Decode four symbols from a bit position after the address `start`, and return the position after them."""
    window = load_word(min(start + (bit >> 3), last)) >> np.uint64(bit & 7)
    for symbol in range(4):
        entry = table + 2 * np.int64(window & np.uint64((1 << MAX_BITS) - 1))
        length = load_byte(entry)
        store_byte(out + symbol, load_byte(entry + 1))
        window >>= np.uint64(length)
        bit += length
    return bit


@helper
def decode(decoding: np.ndarray, at: int, last: int, out: int, limit: int) -> int:
    """Decode the stream at `at` to `out`, and return the address after it.

    Damaged data can give wrong bytes, but no word past the address `last` is read, and `out` needs only `limit` + 16.
    """
    count, at = _get_number(at, last)
    if count == 0:
        return at
    code, at = _get_number(at, last)
    table = address_of(decoding) + (2 << MAX_BITS) * min(code, len(decoding) - 1)
    size_a, at = _get_number(at, last)
    size_b, at = _get_number(at, last)
    size_c, at = _get_number(at, last)
    size_d, at = _get_number(at, last)
    a, b, c, d = 0, 8 * size_a, 8 * (size_a + size_b), 8 * (size_a + size_b + size_c)
    length = _lane_length(min(count, limit))
    for target in range(out, out + length, 4):
        a = _decode_four(table, at, a, last, target)
        b = _decode_four(table, at, b, last, target + length)
        c = _decode_four(table, at, c, last, target + 2 * length)
        d = _decode_four(table, at, d, last, target + 3 * length)
    return at + size_a + size_b + size_c + size_d
