"""Coding one frame as what is left after predicting its pixels: its *residuals*.

The frame is first laid out as a *sheet*. A sheet has a row of zeros on top, and its rows are padded to whole words.
Pixels of several bytes are split into *layers*, one for each byte, which lie below each other: the high bytes of a
depth image hardly change, and its low bytes are noise.

Each row then takes whichever of eight *filters* leaves the least. A filter subtracts, modulo 256, any of these in turn:

    REFERENCE   the same row of a reference sheet      removes what the scene always shows
    ABOVE       the row above                          removes vertical edges, and shading from left to right
    LEFT        the pixel to the left                  removes horizontal edges, and shading from top to bottom

Most residuals are now zero. So a layer is stored as three Huffman-coded streams: the filter of each row; for each 8
pixels a *mask* of those whose residual is not zero; and those residuals. A row that has none is BLANK, with no masks.
"""

import numpy as np

from .._kernels.memory import (
    SPAN,
    accumulate_span,
    add_spans,
    address_of,
    bits_between,
    combine_spans,
    copy_bytes,
    count_bits,
    count_in_span,
    differentiate_span,
    load_byte,
    load_word,
    nonzero_bytes,
    pick_bytes,
    store_byte,
    store_word,
)
from ..compiling import helper
from . import huffman

_REFERENCE, _ABOVE, _LEFT, _BLANK = 1, 2, 4, 8
_CHANGE_OF_FILTER = 4  # about how many bits that costs
_ROWS_FOR_A_FILTER = 4  # at most, and fewer where the residuals grow
_NONE = np.uint64(0)

Layout = tuple[int, int, int]  # a frame's height, its width in pixels, and its layers


def sheet_bytes(height: int, width: int, layers: int) -> int:
    """A sheet ends with some bytes to spare, since the decoder's last span reaches past the end of each row."""
    return (layers * height + 1) * ((width + 7) // 8 * 8) + SPAN


def streams_bytes(height: int, width: int, layers: int) -> int:
    """The scratch that `encode` and `decode` need: for a layer's three streams, for its residuals, and for trials."""
    return 4 * (height + 3) * (width + SPAN) + 4 * (width + 3 * SPAN)


def worst_case(height: int, width: int, layers: int) -> int:
    """The most bytes that `encode` writes."""
    words = height * ((width + 7) // 8)
    return layers * sum(map(huffman.worst_case, (height, words, 8 * words))) + 8


def _shuffles() -> np.ndarray:
    """For each mask, the choices of `pick_bytes` that pack the bytes at its set bits, and that spread them again."""
    choices = np.full((2, 256, 16), 8, np.uint8)
    for mask in range(256):
        places = [bit for bit in range(8) if mask >> bit & 1]
        choices[0, mask, : len(places)] = places
        choices[1, mask, places] = range(len(places))
    return choices


_PACKING, _SPREADING = _shuffles()


@helper
def _stride(layout: Layout) -> int:
    return (layout[1] + 7) // 8 * 8


@helper
def _streams(layout: Layout, start: int) -> tuple[int, int, int, int]:
    """The addresses of the filters, the masks, the values and the residuals in the scratch."""
    size = (layout[0] + 3) * (layout[1] + SPAN)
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
def _filter_row(layout: Layout, filter_: int, pixels: int, reference: int, zeros: int, scratch: int, out: int) -> int:
    """Write a row's residuals to `out`, with zeros after them, and return how many are not zero."""
    width, stride = layout[1], _stride(layout)
    above = pixels - stride if filter_ & _ABOVE else zeros
    same = reference if filter_ & _REFERENCE else zeros
    same_above = reference - stride if filter_ & _REFERENCE and filter_ & _ABOVE else zeros
    count, left = 0, 0
    for at in range(0, width, SPAN):
        combine_spans(scratch, above + at, same + at, zeros, same_above + at)
        combine_spans(out + at, pixels + at, zeros, zeros, scratch)
        if filter_ & _LEFT:
            left = differentiate_span(out + at, left)
        count += count_in_span(out + at, width - at)
    store_word(out + width, _NONE)  # The padding may decode to anything.
    return count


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
    all_filters, packing, trials = 0, address_of(_PACKING), residuals + stride + SPAN
    for layer in range(layers):
        next_mask, next_value, last_filter, count = masks, values, 0, 0
        for row in range(height):
            offset = (1 + layer * height + row) * stride
            pixels, same, filter_ = sheet + offset, reference + offset, last_filter & ~_BLANK
            count_above, count = count, _filter_row(layout, filter_, pixels, same, zeros, trials, residuals)
            # Choosing takes far longer than filtering, and a row mostly wants the filter of the one above.
            if count and (row % _ROWS_FOR_A_FILTER == 1 or 8 * count > 9 * count_above + 32):
                best = _best_filter(layout, filter_, pixels, same, zeros, trials)
                if best != filter_:
                    filter_, count = best, _filter_row(layout, best, pixels, same, zeros, trials, residuals)
            if count == 0:
                filter_ |= _BLANK
            else:
                for at in range(residuals, residuals + stride, 8):
                    mask = nonzero_bytes(load_word(at))
                    store_byte(next_mask, mask)
                    pick_bytes(next_value, at, packing + 16 * mask)
                    next_mask, next_value = next_mask + 1, next_value + count_bits(np.uint64(mask))
            store_byte(filters + row, filter_ ^ last_filter)  # This is 0 while the filter stays the same.
            last_filter = filter_
            all_filters |= filter_
        for start, symbols in ((filters, height), (masks, next_mask - masks), (values, next_value - values)):
            out = huffman.encode(encoding, histogram, start, symbols, out)
    store_word(out, _NONE)  # The decoder reads whole words, and so needs some bytes after the last bit.
    return out + 7, all_filters & _REFERENCE != 0


@helper
def decode(
    layout: Layout, lookup: np.ndarray, code: int, size: int, terms: tuple[int, int, int], streams: int, out: int
) -> None:
    """The reverse of `encode`, into the frame at `out`. `size` is at least 8.

    `terms` are the addresses of the reference sheet, of a sheet of zeros, and of a frame to add, which may be that too.
    """
    height, width, layers = layout
    reference, zeros, base = terms
    stride, last = _stride(layout), code + size - 8
    pitch = (width + SPAN - 1) // SPAN * SPAN
    filters, masks, values, residuals = _streams(layout, streams)
    line = residuals + (height + 1) * pitch  # the latest row, before the base is added
    copy_bytes(line, zeros, pitch)
    spreading = address_of(_SPREADING)
    for layer in range(layers):
        for stream in (filters, masks, values):
            code = huffman.decode(lookup, code, last, stream, height * stride)

        # First put the residuals of all rows in their places. Reading a span just after writing its words would stall.
        next_mask, next_value, filter_ = masks, values, 0
        for row in range(height):
            filter_ ^= load_byte(filters + row)
            store_byte(filters + row, filter_)
            if not filter_ & _BLANK:
                for word in range(stride // 8):
                    mask = load_byte(next_mask + word)
                    pick_bytes(residuals + row * pitch + 8 * word, next_value, spreading + 16 * mask)
                    next_value += count_bits(np.uint64(mask))
                next_mask += stride // 8

        # pixel = residual + above + reference - reference above. A filter leaves out a term by reading it from zeros.
        for row in range(height):
            filter_, start = load_byte(filters + row), row * width * layers + layer
            own = zeros if filter_ & _BLANK else residuals + row * pitch
            above = line if filter_ & _ABOVE else zeros
            same = reference + (1 + layer * height + row) * stride if filter_ & _REFERENCE else zeros
            same_above = same - stride if filter_ & _REFERENCE and filter_ & _ABOVE else zeros
            undoes_left, total = filter_ & (_LEFT | _BLANK) == _LEFT, 0
            # A row's last span reaches into the next rows, which come later, but must not reach beyond the frame.
            takes_spans = layers == 1 and start + pitch <= height * width
            for at in range(0, width, SPAN):
                if undoes_left:
                    total = accumulate_span(own + at, total)
                combine_spans(line + at, own + at, above + at, same + at, same_above + at)
                if takes_spans:
                    add_spans(out + start + at, line + at, base + start + at)
            for pixel in range(0 if takes_spans else width):
                at = start + pixel * layers
                store_byte(out + at, load_byte(line + pixel) + load_byte(base + at))
