"""Coding one frame as what is left after predicting its pixels: its *residuals*.

The frame is first laid out as a *sheet*. A sheet has a row of zeros on top, and its rows are padded to whole words.
Pixels of several bytes are split into *layers*, one for each byte, which lie below each other: the high bytes of a
depth picture hardly change, and its low bytes are noise.

Each row then takes whichever of eight *filters* leaves the least. A filter subtracts, modulo 256, any of these in turn:

    REFERENCE   the same row of a reference sheet      removes what the scene always shows
    ABOVE       the row above                          removes vertical edges, and shading from left to right
    LEFT        the pixel to the left                  removes horizontal edges, and shading from top to bottom

Most residuals are now zero. So a layer is stored as three Huffman-coded streams: the filter of each row; for each 8
pixels a *mask* of those whose residual is not zero; and those residuals. A row that has none is BLANK, with no masks.
"""

import numpy as np

from . import _huffman
from ._memory import (
    SPAN,
    accumulate_span,
    add_bytes,
    bits_between,
    combine_spans,
    copy_bytes,
    count_bits,
    load_byte,
    load_word,
    nonzero_bytes,
    store_byte,
    store_word,
    subtract_bytes,
)
from .compiling import helper

_REFERENCE, _ABOVE, _LEFT, _BLANK = 1, 2, 4, 8
_CHANGE_OF_FILTER = 4  # about how many bits that costs
_NONE, _ALL = np.uint64(0), np.uint64(2**64 - 1)

Layout = tuple[int, int, int]  # a frame's height, its width in pixels, and its layers


def sheet_bytes(height: int, width: int, layers: int) -> int:
    """A sheet ends with some bytes to spare, since the decoder's last span reaches past the end of each row."""
    return (layers * height + 1) * ((width + 7) // 8 * 8) + SPAN


def streams_bytes(height: int, width: int, layers: int) -> int:
    """The scratch that `encode` and `decode` need: for a layer's three streams, for its residuals, and for trials."""
    return 4 * (height + 1) * (width + SPAN) + 4 * (width + 3 * SPAN)


def worst_case(height: int, width: int, layers: int) -> int:
    """The most bytes that `encode` writes."""
    words = height * ((width + 7) // 8)
    return layers * sum(map(_huffman.worst_case, (height, words, 8 * words))) + 8


def _spreading_steps() -> np.ndarray:
    """For each mask, how to move packed bytes to the places of its set bits.

    The k-th byte must move up by 0 to 7 places. It does so in steps of 4, 2 and 1, as the bits of that distance say,
    and no two bytes meet on the way. A row has the bytes that arrive in each of the three steps, then those to keep.
    """
    steps = [[0, 0, 0, 0] for _ in range(256)]
    for mask in range(256):
        targets = [bit for bit in range(8) if mask >> bit & 1]
        for place, target in enumerate(targets):
            for column, step in enumerate((4, 2, 1)):
                if target - place >= step:
                    place += step
                    steps[mask][column] |= 255 << 8 * place
            steps[mask][3] |= 255 << 8 * target
    return np.array(steps, np.uint64)


_STEPS = _spreading_steps()


@helper
def _spread(packed: np.uint64, mask: int) -> np.uint64:
    """The word that has the first bytes of `packed` where the mask has a bit, and zeros elsewhere."""
    steps = _STEPS[np.uint64(mask)]
    packed ^= (packed ^ (packed << np.uint64(32))) & steps[0]
    packed ^= (packed ^ (packed << np.uint64(16))) & steps[1]
    packed ^= (packed ^ (packed << np.uint64(8))) & steps[2]
    return packed & steps[3]


@helper
def _stride(layout: Layout) -> int:
    return (layout[1] + 7) // 8 * 8


@helper
def _streams(layout: Layout, start: int) -> tuple[int, int, int, int]:
    """The addresses of the filters, the masks, the values and the residuals in the scratch."""
    size = (layout[0] + 1) * (layout[1] + SPAN)
    return start, start + size, start + 2 * size, start + 3 * size


@helper
def to_sheet(layout: Layout, frame: int, sheet: int) -> None:
    height, width, layers = layout
    for row in range(height):
        source = frame + row * width * layers
        for layer in range(layers):
            target = sheet + (1 + layer * height + row) * _stride(layout)
            if layers == 1:
                copy_bytes(target, source, width)
            else:
                for pixel in range(width):
                    store_byte(target + pixel, load_byte(source + pixel * layers + layer))


@helper
def from_sheet(layout: Layout, sheet: int, frame: int) -> None:
    height, width, layers = layout
    for row in range(height):
        target = frame + row * width * layers
        for layer in range(layers):
            source = sheet + (1 + layer * height + row) * _stride(layout)
            if layers == 1:
                copy_bytes(target, source, width)
            else:
                for pixel in range(width):
                    store_byte(target + pixel * layers + layer, load_byte(source + pixel))


@helper
def _predicted(filter_: int, pixels: int, reference: int, stride: int) -> np.uint64:
    """What REFERENCE and ABOVE predict for a word, given its addresses in the sheet and in the reference."""
    uses_reference = _ALL if filter_ & _REFERENCE else _NONE
    uses_above = _ALL if filter_ & _ABOVE else _NONE
    above = subtract_bytes(load_word(pixels - stride), load_word(reference - stride) & uses_reference)
    return add_bytes(load_word(reference) & uses_reference, above & uses_above)


@helper
def _filter_row(layout: Layout, filter_: int, pixels: int, reference: int, out: int) -> bool:
    """Write a row's residuals to `out`, and return whether they are all zero."""
    stride, any_bits, before = _stride(layout), _NONE, _NONE
    for at in range(0, stride, 8):
        left_over = subtract_bytes(load_word(pixels + at), _predicted(filter_, pixels + at, reference + at, stride))
        residuals = left_over
        if filter_ & _LEFT:
            residuals = subtract_bytes(left_over, (left_over << np.uint64(8)) | (before >> np.uint64(56)))
        before = left_over
        if at + 8 == stride:  # The padding may decode to anything.
            residuals &= _ALL >> np.uint64(8 * (stride - layout[1]))
        store_word(out + at, residuals)
        any_bits |= residuals
    return any_bits == 0


@helper
def _best_filter(layout: Layout, last_filter: int, pixels: int, reference: int, zeros: int, scratch: int) -> int:
    """The filter that leaves the fewest bits, by an estimate that works on whole spans."""
    width, stride = layout[1], _stride(layout)
    # What the four filters without LEFT leave goes into four lines of the scratch, with zeros before and after each.
    step, first = width + 2 * SPAN, scratch + SPAN
    for at in range(0, width, SPAN):
        row, same = pixels + at, reference + at
        combine_spans(first + at, row, zeros, zeros, zeros)
        combine_spans(first + _REFERENCE * step + at, row, zeros, zeros, same)
        combine_spans(first + _ABOVE * step + at, row, zeros, zeros, row - stride)
        combine_spans(first + 3 * step + at, first + _ABOVE * step + at, same - stride, zeros, same)
    for line in range(first, first + 4 * step, step):
        store_byte(line - 1, 0)
        copy_bytes(line + width, zeros, SPAN)

    best, fewest_bits = 0, 2**62
    for filter_ in range(8):
        line = first + (filter_ & ~_LEFT) * step
        bits = 0 if filter_ == last_filter else _CHANGE_OF_FILTER
        for at in range(line, line + width, SPAN):
            bits += bits_between(at, at - 1 if filter_ & _LEFT else zeros)
        if bits < fewest_bits:
            best, fewest_bits = filter_, bits
    return best


@helper
def encode(
    layout: Layout,
    encoding: np.ndarray,
    histogram: np.ndarray,
    sheet: int,
    reference: int,
    zeros: int,
    streams: int,
    out: int,
) -> tuple[int, bool]:
    """Code a sheet against a reference sheet. Returns the address after the code, and whether any row used that."""
    height, _, layers = layout
    stride = _stride(layout)
    filters, masks, values, residuals = _streams(layout, streams)
    all_filters = 0
    for layer in range(layers):
        next_mask, next_value, last_filter = masks, values, 0
        for row in range(height):
            offset = (1 + layer * height + row) * stride
            filter_ = _best_filter(layout, last_filter & ~_BLANK, sheet + offset, reference + offset, zeros, residuals)
            if _filter_row(layout, filter_, sheet + offset, reference + offset, residuals):
                filter_ |= _BLANK
            else:
                for at in range(residuals, residuals + stride, 8):
                    store_byte(next_mask, nonzero_bytes(load_word(at)))
                    next_mask += 1
                for at in range(residuals, residuals + stride):
                    value = load_byte(at)
                    store_byte(next_value, value)
                    next_value += value != 0
            store_byte(filters + row, filter_ ^ last_filter)  # This is 0 while the filter stays the same.
            last_filter = filter_
            all_filters |= filter_
        for start, count in ((filters, height), (masks, next_mask - masks), (values, next_value - values)):
            out = _huffman.encode(encoding, histogram, start, count, out)
    store_word(out, _NONE)  # The decoder reads whole words, and so needs some bytes after the last bit.
    return out + 7, all_filters & _REFERENCE != 0


@helper
def decode(
    layout: Layout, decoding: np.ndarray, code: int, size: int, reference: int, zeros: int, streams: int, sheet: int
) -> None:
    """The reverse of `encode`. `zeros` is a sheet of them, the top row of `sheet` is too, and `size` is at least 8."""
    height, width, layers = layout
    stride, last = _stride(layout), code + size - 8
    spans = (width + SPAN - 1) // SPAN
    filters, masks, values, residuals = _streams(layout, streams)
    for layer in range(layers):
        for stream in (filters, masks, values):
            code = _huffman.decode(decoding, code, last, stream, height * stride)

        # First put the residuals of all rows in their places. Reading a span just after writing its words would stall.
        next_mask, next_value, filter_ = masks, values, 0
        for row in range(height):
            filter_ ^= load_byte(filters + row)
            store_byte(filters + row, filter_)
            if not filter_ & _BLANK:
                for word in range(stride // 8):
                    mask = load_byte(next_mask + word)
                    store_word(residuals + row * spans * SPAN + 8 * word, _spread(load_word(next_value), mask))
                    next_value += count_bits(np.uint64(mask))
                next_mask += stride // 8

        # pixel = residual + above + reference - reference above. A filter leaves out a term by reading it from zeros.
        for row in range(height):
            filter_, start = load_byte(filters + row), (1 + layer * height + row) * stride
            own = zeros if filter_ & _BLANK else residuals + row * spans * SPAN
            above = sheet + start - stride if filter_ & _ABOVE else zeros
            same = reference + start if filter_ & _REFERENCE else zeros
            same_above = same - stride if filter_ & _REFERENCE and filter_ & _ABOVE else zeros
            undoes_left, total = filter_ & (_LEFT | _BLANK) == _LEFT, 0
            for at in range(0, width, SPAN):
                if undoes_left:
                    total = accumulate_span(own + at, total)
                combine_spans(sheet + start + at, own + at, above + at, same + at, same_above + at)
