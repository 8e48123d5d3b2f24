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
from typing import Any

import numpy as np

from .._kernels.memory import (
    address_of,
    load_byte,
    load_int32,
    load_word,
    move_bytes,
    put_number,
    store_int32,
    store_word,
)
from ..compiling import helper

MAX_BITS = 12  # in a code word
_LANES = 4
_GAP = 16  # bytes between the lanes while they are decoded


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


@functools.cache
def lookup_tables() -> np.ndarray:
    """For each code and any next MAX_BITS bits, the up to three symbols that lie whole within them.

    An entry is `symbols << 8 | their number << 6 | their bits`, with the first symbol lowest.
    """
    decoding = tables()[1].astype(np.uint32)
    window, entries = np.arange(1 << MAX_BITS, dtype=np.uint32), np.zeros(decoding.shape, np.uint32)
    for place in range(3):
        found = np.take_along_axis(decoding, window >> (entries & 63), axis=1)
        fits = ((entries & 63) + (found & 255) <= MAX_BITS) & (entries >> 6 & 3 == place)
        entries += fits * ((found >> 8 << 8 * (place + 1)) + (1 << 6) + (found & 255))
    return np.vstack([entries, entries[-1:]])[:-1]  # The last entry is read with one byte beyond it.


def worst_case(symbols: int) -> int:
    """The most bytes that `encode` writes. One of the codes takes 8 bits for every symbol, and the best is chosen."""
    return symbols + math.ceil(_LANES * 7 / 8) + 5 * (_LANES + 1) + 1 + 8


@helper
def _get_number(at: int, last: int) -> tuple[int, int]:
    """Undo `put_number`. It reads nothing past the address `last`."""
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
def _put_word(words: np.ndarray, symbol: int, waiting: int, bits: int) -> tuple[Any, int]:
    entry = words[np.uint64(load_byte(symbol))]
    return waiting | np.int64(entry >> 8) << bits, bits + (entry & 255)


@helper
def encode(encoding: np.ndarray, histogram: np.ndarray, symbols: int, count: int, out: int) -> int:
    """Code the `count` bytes at `symbols`, and return the address after them. `histogram` is scratch: (5, 256)."""
    out = put_number(out, count)
    if count == 0:
        return out
    length = _lane_length(count)
    histogram[:] = 0
    for at in range(length):
        for lane in range(_LANES):
            if lane * length + at < count:
                histogram[lane, np.uint64(load_byte(symbols + lane * length + at))] += 1
    for lane in range(_LANES):
        for symbol in range(256):
            histogram[_LANES, symbol] += histogram[lane, symbol]
    best, fewest_bits = len(encoding) - 1, 8 * count + 1  # The last code takes 8 bits for every symbol.
    for code in range(len(encoding) if MAX_BITS * count < 2**31 else 0):
        bits = np.int32(0)  # Sums of 32 bits take half the time.
        for symbol in range(256):
            bits = np.int32(bits + np.int32(histogram[_LANES, symbol] * (encoding[code, symbol] & 255)))
        if bits < fewest_bits:
            best, fewest_bits = code, int(bits)
    words = encoding[best]

    out = put_number(out, best)
    for lane in range(_LANES):
        out = put_number(out, (_bits(histogram[lane], words) + 7) // 8)
    for lane in range(_LANES):
        waiting, used = 0, 0  # the bits that do not fill a byte yet, and how many they are
        at, end = symbols + lane * length, symbols + min((lane + 1) * length, count)
        while at < end:
            step = 4 if at + 4 <= end else 1  # Four code words fit beside the waiting bits.
            waiting, used = _put_word(words, at, waiting, used)
            if step == 4:
                for later in range(1, 4):
                    waiting, used = _put_word(words, at + later, waiting, used)
            store_word(out, np.uint64(waiting))
            at, out = at + step, out + (used >> 3)
            waiting, used = waiting >> (used & ~7), used & 7
        out += used > 0
    return out


@helper
def _bits(counts: np.ndarray, words: np.ndarray) -> int:
    total = 0
    for symbol in range(256):
        total += counts[symbol] * (words[symbol] & 255)
    return total


@helper
def _decode_some(table: int, start: int, bit: int, last: int, out: int, end: int) -> tuple[int, int]:
    """Look up four times, from a bit position after the address `start`. Returns the new position and the new `out`.

    Each lookup stores four bytes. A lane that has reached its `end` goes on writing there, within _GAP bytes.
    """
    window, total = load_word(min(start + (bit >> 3), last)) >> np.uint64(bit & 7), 0
    for _ in range(4):
        entry = table + 4 * np.int64(window & np.uint64((1 << MAX_BITS) - 1))
        sizes = load_byte(entry)
        store_int32(out, load_int32(entry + 1))
        window >>= np.uint64(sizes & 63)
        total += sizes
        out += sizes >> 6
    return bit + (total & 63), min(out, end)


@helper
def decode(lookup: np.ndarray, at: int, last: int, out: int, limit: int) -> int:
    """Decode the stream at `at` to `out`, and return the address after it.

    Damaged data can give wrong bytes, but no word past the address `last` is read, and `out` needs only `limit` + 80.
    """
    count, at = _get_number(at, last)
    if count == 0:
        return at
    code, at = _get_number(at, last)
    table = address_of(lookup) + (4 << MAX_BITS) * min(code, len(lookup) - 1)
    size_a, at = _get_number(at, last)
    size_b, at = _get_number(at, last)
    size_c, at = _get_number(at, last)
    size_d, at = _get_number(at, last)
    a, b, c, d = 0, 8 * size_a, 8 * (size_a + size_b), 8 * (size_a + size_b + size_c)
    length = _lane_length(min(count, limit))
    step = length + _GAP
    out_a, out_b, out_c, out_d = out, out + step, out + 2 * step, out + 3 * step
    end_a, end_b, end_c, end_d = out_a + length, out_b + length, out_c + length, out_d + length
    while out_a + out_b + out_c + out_d < end_a + end_b + end_c + end_d:
        a, out_a = _decode_some(table, at, a, last, out_a, end_a)
        b, out_b = _decode_some(table, at, b, last, out_b, end_b)
        c, out_c = _decode_some(table, at, c, last, out_c, end_c)
        d, out_d = _decode_some(table, at, d, last, out_d, end_d)
    for lane in range(1, _LANES):
        move_bytes(out + lane * length, out + lane * step, length)
    return at + size_a + size_b + size_c + size_d
