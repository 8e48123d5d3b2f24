"""Numba kernels that code a frame as the spans of bytes in which it differs from the frame before.

A coded frame is `(length, skip, length bytes)` for each span, then a zero length. `skip` counts the
unchanged bytes since the last span. Numbers are varints: 7 bits a byte, low bits first.
"""

from typing import Any

import numpy as np

from rl_utils._kernels.jit import LANE, copy_bytes, copy_short, helper, jit, word_at

OFFSET_BITS = 32  # a key is `clip << OFFSET_BITS | index of the stack's first frame`
_OFFSET_MASK = (1 << OFFSET_BITS) - 1


def worst_case(frame_bytes: int) -> int:
    """The most bytes a coded frame can take: spans are 8 or more apart, and a header is at most 10."""
    return 2 * frame_bytes + 16


@helper
def _put_number(out: np.ndarray, at: int, number: int) -> int:
    while number >= 128:
        out[at] = number & 127 | 128
        number >>= 7
        at += 1
    out[at] = number
    return at + 1


@helper
def _encode_frame(old: np.ndarray, new: np.ndarray, out: np.ndarray, at: int) -> int:
    size, done = len(new), 0
    while True:
        start = done
        while start + 8 <= size and word_at(old, start) == word_at(new, start):
            start += 8
        while start < size and old[start] == new[start]:
            start += 1
        if start == size:
            return _put_number(out, at, 0)
        # Run on through gaps shorter than a word: they cost less than a header, and suit the byte codec.
        end = start + 1
        while end + 8 <= size and word_at(old, end) != word_at(new, end):
            end += 8
        if end + 8 > size:
            end = size
        while old[end - 1] == new[end - 1]:
            end -= 1
        at = _put_number(out, _put_number(out, at, end - start), start - done)
        copy_bytes(out, at, new, start, end - start)
        at += end - start
        done = end


@jit
def encode(before: bytes, frames: bytes, first: int, frame_bytes: int, out: np.ndarray) -> int:
    """Code `frames` from byte `first` on, starting from the last frame of `before`. Returns the bytes written."""
    old, stack = np.frombuffer(before, np.uint8)[-frame_bytes:], np.frombuffer(frames, np.uint8)
    at = 0
    for start in range(first, len(stack), frame_bytes):
        new = stack[start : start + frame_bytes]
        at = _encode_frame(old, new, out, at)
        old = new
    return at


@jit
def encode_until(old: np.ndarray, frames: np.ndarray, least: int, budget: int, out: np.ndarray) -> tuple[int, int]:
    """Code the rows of `frames`, but stop once `least` of them or more have taken `budget` bytes.

    Returns how many were coded, and the bytes written.
    """
    at = _encode_frame(old, frames[0], out, 0)
    count = 1
    while count < len(frames) and (count < least or at < budget):
        at = _encode_frame(frames[count - 1], frames[count], out, at)
        count += 1
    return count, at


@jit
def find_slides(stacks: np.ndarray, next_stacks: np.ndarray, frame_bytes: int) -> np.ndarray:
    """For rows of bytes: whether a stack is the last row's next stack, and its own next one slides by a frame."""
    slides = np.zeros(len(stacks), np.bool_)
    for row in range(1, len(stacks)):
        stack = stacks[row]
        slides[row] = _equal(stack, next_stacks[row - 1]) and _equal(stack[frame_bytes:], next_stacks[row])
    return slides


@helper
def _equal(short: np.ndarray, long: np.ndarray) -> bool:
    """Whether `long` begins with `short`. With no early exit, the compiler compares many bytes at once."""
    differences = np.uint8(0)
    for index in range(len(short)):
        differences = np.uint8(differences | short[index] ^ long[index])
    return bool(differences == 0)


@helper
def _get_number(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A varint and the index after it. The number is -1 if it runs past `end` or past 35 bits."""
    number = shift = 0
    while at < end and shift < 35:
        byte = np.int64(data[at])
        number |= int(byte & 127) << shift
        at += 1
        if byte < 128:
            return number, at
        shift += 7
    return -1, at


@helper
def _decode_frame(data: np.ndarray, at: int, end: int, frame: np.ndarray) -> int:
    """Patch `frame`, which has LANE spare bytes. Returns the index of the next coded frame, or -1 for damaged data."""
    done, size = 0, len(frame) - LANE
    while True:
        # Nearly every span is short and has a skip of one or two bytes. Such a span takes no branch that varies.
        header: Any = np.int64(word_at(data, at)) if at + 3 + LANE <= len(data) else np.int64(0)
        length = header & 255
        if 0 < length <= LANE and header & 0x808000 != 0x808000:
            two_bytes = header >> 15 & 1
            done += (header >> 8 & 127) + two_bytes * (header >> 9 & 127 << 7)
            at += 2 + two_bytes
            if at + length > end or done + length > size:
                return -1
            copy_short(frame, done, data, at, length)
        else:
            length, at = _get_number(data, at, end)
            if length <= 0:
                return at if length == 0 else -1
            skip, at = _get_number(data, at, end)
            done += skip
            if skip < 0 or at + length > end or done + length > size:
                return -1
            copy_bytes(frame, done, data, at, length)
        at += length
        done += length


@jit
def decode(
    clips: bytes,
    sizes: np.ndarray,
    references: np.ndarray,
    bases: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fill `out[i]` with the stack at `keys[i]`, in one pass over each clip. Returns False for damaged data.

    clips: the clips that `keys` name, joined in ascending order; `sizes` has their lengths.
    references: (any, frame_bytes). A clip's first byte, plus its entry in `bases`, picks the one that its first
    frame is coded against.
    order: argsort of `keys`.  out: (len(keys), frames in a stack, frame_bytes).
    """
    data = np.frombuffer(clips, np.uint8)
    depth, frame_bytes = out.shape[1], out.shape[2]
    frame = np.empty(frame_bytes + LANE, np.uint8)
    first = end = 0  # order[first:last] are the stacks of this clip that still lack frames
    for number, size in enumerate(sizes):
        at, end = end, end + size
        if size == 0 or not 0 <= bases[number] + data[at] < len(references):
            return False
        copy_bytes(frame, 0, references, (bases[number] + data[at]) * frame_bytes, frame_bytes)
        at += 1
        last = first + 1
        while last < len(keys) and keys[order[last]] >> OFFSET_BITS == keys[order[first]] >> OFFSET_BITS:
            last += 1
        index = 0
        while first < last:
            at = _decode_frame(data, at, end, frame)
            if at < 0:
                return False
            for wanted in range(first, last):
                row = order[wanted]
                position = index - (keys[row] & _OFFSET_MASK)
                if position < 0:
                    break
                copy_bytes(out, (row * depth + position) * frame_bytes, frame, 0, frame_bytes)
                if position == depth - 1:
                    first += 1
            index += 1
    return True
