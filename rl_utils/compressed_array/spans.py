"""Coding a frame as the spans of bytes in which it differs from the frame before.

A coded frame is `(length, skip, length bytes)` for each span, then a zero length. `skip` counts the
unchanged bytes since the last span. Numbers are varints: 7 bits a byte, low bits first.
"""

from typing import Any

import numpy as np

from ._kernels import memory
from ._kernels.memory import SPAN as LANE
from .compiling import helper, threaded_kernel

# These three take contiguous uint8 arrays and indices, and check no bounds: the calling kernel must.


@helper
def _word_at(array: np.ndarray, index: int) -> Any:
    return memory.load_word(memory.address_of(array) + index)


@helper
def _copy_bytes(target: np.ndarray, to: int, source: np.ndarray, origin: int, count: int) -> None:
    """Numba's slice assignment is far slower."""
    memory.copy_bytes(memory.address_of(target) + to, memory.address_of(source) + origin, count)


@helper
def _copy_short(target: np.ndarray, to: int, source: np.ndarray, origin: int, count: int) -> None:
    """For up to LANE bytes. Both arrays need LANE bytes of room."""
    memory.copy_short(memory.address_of(target) + to, memory.address_of(source) + origin, count)


def worst_case(frame_bytes: int) -> int:
    """The most bytes a coded frame can take: spans are 8 or more apart, and a header is at most 10."""
    return 2 * frame_bytes + 16


def most_bytes(frames: int, frame_bytes: int) -> int:
    """No sound clip of so many frames is longer than this, before its codec."""
    return 1 + frames * worst_case(frame_bytes)


class References:
    """The few frames that clips begin from, one a row. They are only ever added to."""

    def __init__(self, frame_bytes: int) -> None:
        self.frames = np.empty((0, frame_bytes), np.uint8)
        self.picked = 0

    def pick(self, frame: bytes) -> int:
        """The one that is closest to this frame. A screen unlike all of them may become one."""
        pixels = np.frombuffer(frame, np.uint8)
        distances = [np.count_nonzero(reference != pixels) for reference in self.frames]
        self.picked += 1
        # They are never freed, so their number may grow only with the logarithm of the clips'.
        if not distances or (min(distances) > len(pixels) // 8 and self.picked >> len(distances) >= 4):
            self.frames = np.vstack((self.frames, pixels))
            return len(distances)
        return distances.index(min(distances))


@helper
def _encode_frame(old: np.ndarray, new: np.ndarray, out: np.ndarray, at: int) -> int:
    size, done, origin = len(new), 0, memory.address_of(out)
    while True:
        start = done
        while start + 8 <= size and _word_at(old, start) == _word_at(new, start):
            start += 8
        while start < size and old[start] == new[start]:
            start += 1
        if start == size:
            return memory.put_number(origin + at, 0) - origin
        # Run on through gaps shorter than a word: they cost less than a header, and suit the byte codec.
        end = start + 1
        while end + 8 <= size and _word_at(old, end) != _word_at(new, end):
            end += 8
        if end + 8 > size:
            end = size
        while old[end - 1] == new[end - 1]:
            end -= 1
        after_length = memory.put_number(origin + at, end - start)
        at = memory.put_number(after_length, start - done) - origin
        _copy_bytes(out, at, new, start, end - start)
        at += end - start
        done = end


@threaded_kernel
def encode(before: bytes, frames: bytes, first: int, frame_bytes: int, out: np.ndarray) -> int:
    """Code `frames` from byte `first` on, starting from the last frame of `before`. Returns the bytes written."""
    old, stack = np.frombuffer(before, np.uint8)[-frame_bytes:], np.frombuffer(frames, np.uint8)
    at = 0
    for start in range(first, len(stack), frame_bytes):
        new = stack[start : start + frame_bytes]
        at = _encode_frame(old, new, out, at)
        old = new
    return at


@threaded_kernel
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


@threaded_kernel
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
    """A varint and the index after it. The number is -1 if it runs past `end` or past 35 bits: that is damage."""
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
        header: Any = np.int64(_word_at(data, at)) if at + 3 + LANE <= len(data) else np.int64(0)
        length = header & 255
        if 0 < length <= LANE and header & 0x808000 != 0x808000:
            two_bytes = header >> 15 & 1
            done += (header >> 8 & 127) + two_bytes * (header >> 9 & 127 << 7)
            at += 2 + two_bytes
            if at + length > end or done + length > size:
                return -1
            _copy_short(frame, done, data, at, length)
        else:
            length, at = _get_number(data, at, end)
            if length <= 0:
                return at if length == 0 else -1
            skip, at = _get_number(data, at, end)
            done += skip
            if skip < 0 or at + length > end or done + length > size:
                return -1
            _copy_bytes(frame, done, data, at, length)
        at += length
        done += length


@threaded_kernel
def _clips_in(keys: np.ndarray, bits: int, order: np.ndarray, numbers: np.ndarray) -> int:
    count = 0
    for row in order:
        if count == 0 or numbers[count - 1] != keys[row] >> bits:
            numbers[count] = keys[row] >> bits
            count += 1
    return count


def in_order(keys: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The argsort of flat keys, each of which is `clip << bits | place of a frame`, and the clips that they name."""
    order, numbers = keys.argsort(), np.empty(len(keys), np.int64)
    return order, numbers[: _clips_in(keys, bits, order, numbers)]


@threaded_kernel
def _decode(
    clips: bytes,
    sizes: np.ndarray,
    references: np.ndarray,
    bases: np.ndarray,
    keys: np.ndarray,
    bits: int,
    order: np.ndarray,
    out: np.ndarray,
) -> bool:
    data, frame_bytes = np.frombuffer(clips, np.uint8), references.shape[1]
    frame = np.zeros(frame_bytes + LANE, np.uint8)
    done = end = 0  # order[:done] are the rows that have their frame
    for number, size in enumerate(sizes):
        at, end = end, end + size
        next_key = keys[order[done]] >> bits << bits  # of the frame that `at` leads to
        if size == 0 and keys[order[done]] == 0:
            next_key = 1
        elif size == 0 or not 0 <= bases[number] + data[at] < len(references):
            return False
        else:
            _copy_bytes(frame, 0, references, (bases[number] + data[at]) * frame_bytes, frame_bytes)
            at += 1
        clip = keys[order[done]] >> bits
        while done < len(keys) and keys[order[done]] >> bits == clip:
            while next_key <= keys[order[done]]:
                at, next_key = _decode_frame(data, at, end, frame), next_key + 1
                if at < 0:
                    return False
            _copy_bytes(out, order[done] * frame_bytes, frame, 0, frame_bytes)
            done += 1
    return done == len(keys)


def decode(
    clips: list[bytes],
    references: np.ndarray,
    bases: np.ndarray,
    keys: np.ndarray,
    bits: int,
    order: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill row i of the contiguous `out` with the frame at `keys[i]`, in one pass over each clip.

    clips, order: those that `in_order` names for the keys, and their order. Key 0 in an empty clip is a frame of zeros.
    references: (any, frame_bytes). A clip's first byte, plus its entry in `bases`, picks the one that it begins from.
    """
    sizes = np.fromiter(map(len, clips), np.int64, len(clips))
    if not _decode(b"".join(clips), sizes, references, bases, keys, bits, order, out.reshape(-1)):
        raise ValueError("a clip is damaged")
