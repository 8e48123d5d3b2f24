"""The kernels that find, free, encode and decode the entries of a residual pool. `pool.py` explains the scheme.

An entry is four words: the hash of the frame's pixels, the address of its bytes, and then these int32 fields.
Kernels do their work in `scratch`, a uint8 array of `scratch_bytes`, which starts as zeros.
"""

from typing import Any

import numpy as np

from .._kernels.memory import (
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
)
from .._kernels.table import (
    USED,
    count_at,
    entry_at,
    first_in_bucket,
    insert,
    mix,
    next_in_bucket,
    remove,
    set_count,
    zero_counts,
)
from ..compiling import helper, kernel, threaded_kernel
from . import prediction
from .prediction import Layout

WORDS = 4
SIZE = 4  # of the entry's bytes; a frame that does not compress has its plain pixels there, and so their size
REFERENCE = 5  # the place of the reference sheet that the frame is coded against, or 0 for a sheet of zeros
BASE = 6  # the place of the frame that was subtracted from this one first, or 0
IS_REFERENCE = 7  # 1 if the bytes are a reference sheet, and not a frame

_SAMPLED_SPANS = 64  # that are compared to choose a reference


def scratch_bytes(layout: Layout) -> int:
    """Room for a sheet to work on, a sheet of zeros, a spare frame, and the streams of a layer."""
    return 3 * prediction.sheet_bytes(*layout) + prediction.streams_bytes(*layout)


_sheet_bytes = helper(prediction.sheet_bytes)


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
def _decode_one(
    table: np.ndarray, layout: Layout, lookup: np.ndarray, scratch: np.ndarray, place: int, base: int, out: int
) -> None:
    """Decode an entry, and add the frame at the address `base`."""
    _, zeros, _, streams = _parts(layout, scratch)
    code, size, reference = _bytes_of(table, place), _field(table, place, SIZE), _field(table, place, REFERENCE)
    for at in range(0, min(size, 4096), 64):  # The lanes are read side by side, so ask for all their bytes at once.
        prefetch(code + at)
    if size == _frame_bytes(layout):  # A plain frame has no base.
        copy_bytes(out, code, size)
    else:
        against = _bytes_of(table, reference) if reference else zeros
        prediction.decode(layout, lookup, code, size, (against, zeros, base), streams, out)


@threaded_kernel
def decode(
    table: np.ndarray,
    layout: Layout,
    lookup: np.ndarray,
    scratch: np.ndarray,
    places: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out[rows[i]]` with the frame at `places[i]`, for each place above 0. A repeat is only copied."""
    size, frames = _frame_bytes(layout), address_of(out)
    _, zeros, spare, _ = _parts(layout, scratch)
    latest = np.zeros(1024, np.int64)  # where in the list each place was last decoded, by the place's low bits
    # Frames with no base go first, since the others need them.
    for with_base in (False, True):
        for at in range(len(places)):
            place, pixels = np.int64(places[at]), frames + rows[at] * size
            if place <= 0 or (_field(table, place, BASE) != 0) != with_base:
                continue
            twin = latest[place & 1023]
            if twin < at and places[twin] == place:
                copy_bytes(pixels, frames + rows[twin] * size, size)
                continue
            # The base is most often in this batch too. If it is not, it is decoded to the spare frame.
            base = _field(table, place, BASE)
            base_at = latest[base & 1023]
            is_here = base == 0 or places[base_at] == base
            added = zeros if base == 0 else frames + rows[base_at] * size if is_here else spare
            for wanted, addend, target in ((0 if is_here else base, zeros, spare), (place, added, pixels)):
                if wanted:
                    _decode_one(table, layout, lookup, scratch, wanted, addend, target)
            latest[place & 1023] = at


# ---- Writing ----


@threaded_kernel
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


@helper
def _lay_out(layout: Layout, scratch: np.ndarray, pixels: int, base: int) -> bool:
    """Make the sheet of a frame, or of its difference from a base if it has one and that is smoother. Returns which."""
    sheet, zeros, difference, _ = _parts(layout, scratch)
    size, width = _frame_bytes(layout), layout[1] * layout[2]
    uses_base = False
    if base:
        for at in range(0, size - SPAN + 1, SPAN):
            combine_spans(difference + at, pixels + at, zeros, zeros, base + at)
        for at in range(size - size % SPAN, size):
            store_byte(difference + at, load_byte(pixels + at) - load_byte(base + at))
        uses_base = _roughness(difference, width, size) < _roughness(pixels, width, size)
    prediction.to_sheet(layout, difference if uses_base else pixels, sheet)
    return uses_base


@helper
def _nearest(layout: Layout, sheet: int, references: np.ndarray) -> int:
    """The number of the reference that differs least from the sheet, judged on a sample of its spans. -1 if none."""
    size, best, fewest_bits = _sheet_bytes(*layout), -1, 2**62
    step = max(size // _SAMPLED_SPANS, SPAN) | 1
    for number in range(len(references) - 1, -1, -1):  # The last was used last, and often cuts the others short.
        bits, at = 0, 0
        while at <= size - SPAN and bits < fewest_bits:
            bits += bits_between(sheet + at, references[number] + at)
            at += step
            # Most references are of another colour or another scene, which shows early.
            if at == 12 * step and best >= 0 and bits * size > 2 * at * fewest_bits:
                bits = fewest_bits
        if bits < fewest_bits:
            best, fewest_bits = number, bits
    return best


@kernel
def plan(rows: np.ndarray, planes: int) -> np.ndarray:
    """The jobs of `encode` for these rising rows. An image's green goes first, and is then the base of its others."""
    jobs, start = np.full((len(rows), 4), -1, np.int64), 0
    for at in range(len(rows)):
        jobs[at, 0] = rows[at]
        if rows[at] // planes != rows[start] // planes:
            start = at
        if rows[at] % planes == 1 and at > start:
            jobs[start, 0], jobs[at, 0], jobs[at, 1] = rows[at], rows[start], rows[at]
        elif at > start and jobs[start, 0] % planes == 1:
            jobs[at, 1] = jobs[start, 0]
    return jobs


@threaded_kernel
def encode(
    layout: Layout,
    encoding: np.ndarray,
    scratch: np.ndarray,
    frames: np.ndarray,
    references: np.ndarray,
    jobs: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Code some frames, each against the nearest of the sheets at the addresses `references`. It changes no table.

    A job is a row of four: the frame's row; the row of its base, or -1; and, as results, the size of its code and the
    number of its reference, or -1. A base that was of no use is set to -1. The last job's sheet stays in the scratch.
    """
    sheet, zeros, _, streams = _parts(layout, scratch)
    histogram, size = np.empty((5, 256), np.int32), _frame_bytes(layout)
    for job in range(len(jobs)):
        pixels, base = address_of(frames) + jobs[job, 0] * size, address_of(frames) + jobs[job, 1] * size
        if not _lay_out(layout, scratch, pixels, base if jobs[job, 1] >= 0 else 0):
            jobs[job, 1] = -1
        number = _nearest(layout, sheet, references)
        out, against = address_of(codes) + job * codes.shape[1], references[number] if number >= 0 else zeros
        end, is_used = prediction.encode(layout, encoding, histogram, sheet, against, zeros, streams, out)
        jobs[job, 2], jobs[job, 3] = end - out, number if is_used else -1


@kernel
def addresses(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of the bytes at these places."""
    found = np.empty(len(places), np.int64)
    for at in range(len(places)):
        found[at] = _bytes_of(table, places[at])
    return found


# ---- Entries, and the references to them ----


@helper
def _retain(table: np.ndarray, place: int) -> None:
    if place:
        set_count(table, place, count_at(table, place) + 1)


@kernel
def find_or_add(table: np.ndarray, entries: np.ndarray, places: np.ndarray) -> None:
    """Fill in the place of each entry, which is a row of 8 int32. A new one has a count of 0. The table must have room.

    A base of -n stands for the entry n rows further up. The caller must keep the bytes of new entries alive.
    """
    for row in range(len(entries)):
        entry, new = entries[row], address_of(entries) + 8 * WORDS * row
        if entry[BASE] < 0:
            entry[BASE] = places[row + entry[BASE]]
        place = first_in_bucket(table, new)
        while place:
            old = entry_at(table, place, WORDS)
            is_alike = _equal(old, new, 8) and _equal(old + 16, new + 16, 16)
            if is_alike and _equal(_bytes_of(table, place), np.int64(load_word(new + 8)), entry[SIZE]):
                break
            place = next_in_bucket(table, place)
        if not place:
            _retain(table, entry[REFERENCE])
            _retain(table, entry[BASE])
            place = insert(table, new)
        places[row] = place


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
