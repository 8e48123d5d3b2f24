"""The kernels that find, free, encode and decode the entries of a residual pool. `_residuals.py` explains the scheme.

An entry is four words: the hash of the frame's pixels, the address of its bytes, and then these int32 fields.
Kernels do their work in `scratch`, a uint8 array of `scratch_bytes`, which starts as zeros.
"""

from typing import Any

import numpy as np

from . import _prediction
from ._memory import (
    SPAN,
    address_of,
    bits_between,
    combine_spans,
    copy_bytes,
    load_byte,
    load_int32,
    load_word,
    prefetch,
    store_byte,
    store_word,
    subtract_bytes,
)
from ._prediction import Layout
from ._table import (
    USED,
    count_at,
    entry_at,
    first_in_bucket,
    insert,
    mix,
    next_in_bucket,
    next_place,
    remove,
    set_count,
    zero_counts,
)
from .compiling import helper, kernel, threaded_kernel

WORDS = 4
SIZE = 4  # of the entry's bytes; a frame that does not compress has its plain pixels there, and so their size
REFERENCE = 5  # the place of the reference sheet that the frame is coded against, or 0 for a sheet of zeros
BASE = 6  # the place of the frame that was subtracted from this one first, or 0
IS_REFERENCE = 7  # 1 if the bytes are a reference sheet, and not a frame

_SAMPLED_SPANS = 100  # that are compared to choose a reference


def scratch_bytes(layout: Layout) -> int:
    """Room for a sheet to work on, a sheet of zeros, a spare frame, and the streams of a layer."""
    return 3 * _prediction.sheet_bytes(*layout) + _prediction.streams_bytes(*layout)


_sheet_bytes = helper(_prediction.sheet_bytes)


@helper
def _frame_bytes(layout: Layout) -> int:
    return layout[0] * layout[1] * layout[2]


@helper
def _parts(layout: Layout, scratch: np.ndarray) -> tuple[int, int, int, int]:
    """The addresses of what `scratch_bytes` lists."""
    start, size = address_of(scratch), _sheet_bytes(*layout)
    return start, start + size, start + 2 * size, start + 3 * size


@helper
def _field(table: np.ndarray, place: int, field: int) -> int:
    return load_int32(entry_at(table, place, WORDS) + 4 * field)


@helper
def _bytes_of(table: np.ndarray, place: int) -> Any:
    return np.int64(load_word(entry_at(table, place, WORDS) + 8))


@helper
def _equal(first: int, second: int, size: int) -> bool:
    difference = 0
    for at in range(size & ~7, size):
        difference |= load_byte(first + at) ^ load_byte(second + at)
    word_difference = np.uint64(0)
    for at in range(size // 8):
        word_difference |= load_word(first + 8 * at) ^ load_word(second + 8 * at)
    return difference == 0 and word_difference == 0


@helper
def _hash(table: np.ndarray, pixels: int, size: int) -> np.uint64:
    """Two chains take turns, since each step must wait for the one before."""
    even = odd = np.uint64(0)
    for at in range(pixels, pixels + size - 15, 16):
        even, odd = mix(table, even, load_word(at)), mix(table, odd, load_word(at + 8))
    for at in range(pixels + (size & ~15), pixels + size):
        even = mix(table, even, np.uint64(load_byte(at)))
    return mix(table, mix(table, even, np.uint64(1)), odd)


# ---- Reading ----


@helper
def _decode_alone(
    table: np.ndarray, layout: Layout, decoding: np.ndarray, scratch: np.ndarray, place: int, out: int
) -> None:
    """Decode an entry's own bytes. Its base, if it has one, is still to be added."""
    sheet, zeros, _, streams = _parts(layout, scratch)
    code, size, reference = _bytes_of(table, place), _field(table, place, SIZE), _field(table, place, REFERENCE)
    for at in range(0, min(size, 4096), 64):  # The lanes are read side by side, so ask for all their bytes at once.
        prefetch(code + at)
    if size == _frame_bytes(layout):
        copy_bytes(out, code, size)
    else:
        against = _bytes_of(table, reference) if reference else zeros
        _prediction.decode(layout, decoding, code, size, against, zeros, streams, sheet)
        _prediction.from_sheet(layout, sheet, out)


@helper
def _add_base(pixels: int, base: int, zeros: int, size: int) -> None:
    for at in range(0, size - SPAN + 1, SPAN):
        combine_spans(pixels + at, pixels + at, base + at, zeros, zeros)
    for at in range(size - size % SPAN, size):
        store_byte(pixels + at, load_byte(pixels + at) + load_byte(base + at))


@threaded_kernel
def decode(
    table: np.ndarray, layout: Layout, decoding: np.ndarray, scratch: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out[i]` with the frame at `places[i]`, for each place above 0. A frame that repeats is only copied."""
    size, frames = _frame_bytes(layout), address_of(out)
    _, zeros, spare, _ = _parts(layout, scratch)
    latest = np.zeros(1024, np.int64)  # the row in which each place was last decoded, by the place's low bits
    # Frames with no base go first, since the others need them.
    for with_base in (False, True):
        for row in range(len(places)):
            place, pixels = np.int64(places[row]), frames + row * size
            if place <= 0 or (_field(table, place, BASE) != 0) != with_base:
                continue
            twin = latest[place & 1023]
            if twin < row and places[twin] == place:
                copy_bytes(pixels, frames + twin * size, size)
                continue
            # The base is most often in this batch too. If it is not, it is decoded to the spare frame.
            base = _field(table, place, BASE)
            base_row = latest[base & 1023]
            in_batch = places[base_row] == base
            for wanted, target in ((0 if in_batch else base, spare), (place, pixels)):
                if wanted:
                    _decode_alone(table, layout, decoding, scratch, wanted, target)
            if with_base:
                _add_base(pixels, frames + base_row * size if in_batch else spare, zeros, size)
            latest[place & 1023] = row


# ---- Writing ----


@kernel
def look_up(table: np.ndarray, frames: np.ndarray, hashes: np.ndarray, places: np.ndarray) -> None:
    """Fill in each frame's hash, and the place of a frame with that hash, or 0. The caller must confirm the pixels."""
    size = frames.shape[1] * frames.shape[2]
    for row in range(len(frames)):
        hashes[row] = _hash(table, address_of(frames) + row * size, size)
        place = first_in_bucket(table, address_of(hashes) + 8 * row)
        while place and (load_word(entry_at(table, place, WORDS)) != hashes[row] or _field(table, place, IS_REFERENCE)):
            place = next_in_bucket(table, place)
        places[row] = place


@helper
def _roughness(frame: int, width: int, size: int) -> int:
    """About how many bits a sample of the frame takes, once the row above is subtracted."""
    bits = 0
    for at in range(frame + width, frame + size - SPAN + 1, max(size // _SAMPLED_SPANS, SPAN) | 1):
        bits += bits_between(at, at - width)
    return bits


@kernel
def lay_out(layout: Layout, scratch: np.ndarray, frames: np.ndarray, row: int, base_row: int) -> bool:
    """Make the sheet of a frame, or of its difference from another if that is smoother. Returns whether it is."""
    sheet, _, difference, _ = _parts(layout, scratch)
    size, width = _frame_bytes(layout), frames.shape[2]
    pixels, base = address_of(frames) + row * size, address_of(frames) + base_row * size
    uses_base = False
    if base_row != row:
        for at in range(size // 8):
            store_word(difference + 8 * at, subtract_bytes(load_word(pixels + 8 * at), load_word(base + 8 * at)))
        for at in range(size & ~7, size):
            store_byte(difference + at, load_byte(pixels + at) - load_byte(base + at))
        uses_base = _roughness(difference, width, size) < _roughness(pixels, width, size)
    _prediction.to_sheet(layout, difference if uses_base else pixels, sheet)
    return uses_base


@kernel
def nearest(table: np.ndarray, layout: Layout, scratch: np.ndarray, candidates: np.ndarray) -> int:
    """The place of the candidate that differs least from the sheet, judged on a sample of its spans. 0 if none."""
    sheet, size = address_of(scratch), _sheet_bytes(*layout)
    best, fewest_bits = 0, 2**62
    for place in candidates[::-1]:  # The last was used last, and is often the best again, which cuts the others short.
        reference, bits = _bytes_of(table, place), 0
        for at in range(0, size - SPAN + 1, max(size // _SAMPLED_SPANS, SPAN) | 1):
            bits += bits_between(sheet + at, reference + at)
            if bits >= fewest_bits:
                break
        if bits < fewest_bits:
            best, fewest_bits = place, bits
    return best


@kernel
def encode(
    layout: Layout, encoding: np.ndarray, scratch: np.ndarray, reference: bytes, out: np.ndarray
) -> tuple[int, bool]:
    """Code the sheet against a reference, which may be empty. Returns the code's size, and whether it uses that."""
    sheet, zeros, _, streams = _parts(layout, scratch)
    against = address_of(np.frombuffer(reference, np.uint8)) if len(reference) else zeros
    histogram = np.empty(256, np.int64)
    end, uses_reference = _prediction.encode(
        layout, encoding, histogram, sheet, against, zeros, streams, address_of(out)
    )
    return end - address_of(out), uses_reference


# ---- Entries, and the references to them ----


@helper
def _retain(table: np.ndarray, place: int) -> None:
    if place:
        set_count(table, place, count_at(table, place) + 1)


@kernel
def free_place(table: np.ndarray) -> int:
    return next_place(table)


@kernel
def find_or_add(
    table: np.ndarray, entry: np.ndarray, data: bytes, hash_: int, reference: int, base: int, is_reference: int
) -> int:
    """The place of the entry with these very fields and bytes. A new one takes the `free_place`, with a count of 0.

    The caller must keep `data` alive from then on. `entry` is scratch: 8 int32.
    """
    new, address = address_of(entry), address_of(np.frombuffer(data, np.uint8))
    store_word(new, np.uint64(hash_))
    store_word(new + 8, np.uint64(address))
    entry[SIZE], entry[REFERENCE], entry[BASE], entry[IS_REFERENCE] = len(data), reference, base, is_reference
    place = first_in_bucket(table, new)
    while place:
        old = entry_at(table, place, WORDS)
        if (
            _equal(old, new, 8)
            and _equal(old + 16, new + 16, 16)
            and _equal(_bytes_of(table, place), address, len(data))
        ):
            return place
        place = next_in_bucket(table, place)
    _retain(table, reference)
    _retain(table, base)
    return insert(table, new)


@kernel
def retain(table: np.ndarray, places: np.ndarray) -> None:
    for place in places:
        _retain(table, np.int64(place))


@kernel
def release(table: np.ndarray, places: np.ndarray, freed: np.ndarray) -> int:
    """Give up a reference to each place. Lists the places that this frees, at most 4 for each, and returns how many."""
    count = 0
    for first in places:
        # A frame that goes gives up its reference sheet and its base, and a base that goes gives up its own sheet.
        frame = int(first)
        while frame:
            place, frame = frame, 0
            while place and count_at(table, place) > 0:
                set_count(table, place, count_at(table, place) - 1)
                if count_at(table, place) > 0:
                    break
                remove(table, place)
                freed[count] = place
                count += 1
                frame = frame or _field(table, place, BASE)
                place = _field(table, place, REFERENCE)
    return count


@kernel
def recount(table: np.ndarray, places: np.ndarray) -> None:
    """Count all references afresh, given that `places` are all the frames in use. Unused entries are left at 0."""
    zero_counts(table)
    for place in places:
        _retain(table, np.int64(place))
    for place in range(1, table[USED]):
        if count_at(table, place) >= 0:
            _retain(table, _field(table, place, REFERENCE))
            _retain(table, _field(table, place, BASE))
