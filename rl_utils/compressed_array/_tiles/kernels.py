"""The kernels that find, free, encode and decode tiles and groups. `pool.py` explains the scheme.

A frame's *tree* is an array of its ids, in which group g's quarters are items 4g to 4g + 3, top level first. The last
item is the frame's own id. `homes[g]` is the item that holds group g's id. `places` goes the other way: for an item it
has the number of its group, or the byte of the frame at which its tile starts, or -1 if it lies outside.
"""

import numpy as np

from .._kernels.memory import address_of, copy_bytes, load_int32, load_word, prefetch, store_word
from .._kernels.table import (
    USED,
    count_at,
    entry_at,
    first_in_bucket,
    has_room,
    insert,
    next_in_bucket,
    remove,
    set_count,
    zero_counts,
)
from ..compiling import helper, kernel, threaded_kernel

TILE = 6  # A tile has this many rows, and each is one word.
GROUP = 2  # A group's four int32 ids are this many words.
_BATCH = 32  # frames that are decoded together
_PLACE = 2**32 - 1  # the bits of a number that hold a place, below those that hold a frame
_STACK = 128  # ids that wait to be released; each level of the tree leaves at most three


@helper
def _holds(table: np.ndarray, place: int, entry: int, words: int) -> bool:
    """Whether the table has, at that place, the very words that are at the address `entry`."""
    held, difference = entry_at(table, place, words), np.uint64(0)
    for at in range(0, 8 * words, 8):
        difference |= load_word(held + at) ^ load_word(entry + at)
    return difference == 0


@helper
def _find(table: np.ndarray, entry: int, words: int) -> int:
    """The place of an entry, or -1 if it is new."""
    if _holds(table, 0, entry, words):
        return 0
    place = first_in_bucket(table, entry)
    while place and not _holds(table, place, entry, words):
        place = next_in_bucket(table, place)
    return place or -1


@helper
def _retain(tiles: np.ndarray, groups: np.ndarray, id_: int) -> None:
    if id_ > 0:
        set_count(groups, id_, count_at(groups, id_) + 1)
    elif id_ < 0:
        set_count(tiles, -id_, count_at(tiles, -id_) + 1)


@helper
def _quarter(groups: np.ndarray, place: int, quarter: int) -> int:
    return load_int32(entry_at(groups, place, GROUP) + 4 * quarter)


@helper
def _tile_id(tiles: np.ndarray, entry: int) -> int:
    place = _find(tiles, entry, TILE)
    return -(place if place >= 0 else insert(tiles, entry))


@helper
def _group_id(tiles: np.ndarray, groups: np.ndarray, entry: int) -> int:
    place = _find(groups, entry, GROUP)
    if place < 0:
        place = insert(groups, entry)
        for quarter in range(4):
            _retain(tiles, groups, _quarter(groups, place, quarter))
    return place


@helper
def _release(tiles: np.ndarray, groups: np.ndarray, first: int, pending: np.ndarray) -> None:
    """Give up one reference to an id. A group that loses its last one gives up its four quarters in turn."""
    pending[0], size = first, 1
    while size:
        size -= 1
        id_ = pending[size]
        table, place = (groups if id_ > 0 else tiles), abs(id_)
        if place == 0 or count_at(table, place) <= 0:
            continue
        set_count(table, place, count_at(table, place) - 1)
        if count_at(table, place) == 0:
            remove(table, place)
            for quarter in range(4 if id_ > 0 else 0):
                pending[size] = _quarter(groups, place, quarter)
                size += 1


@kernel
def retain(tiles: np.ndarray, groups: np.ndarray, ids: np.ndarray, change: int) -> bool:
    """Take (+1) or give up (-1) a reference to each frame. Returns False, and does nothing, if one is unknown."""
    pending = np.empty(_STACK, np.int64)
    for id_ in ids:
        if not 0 <= id_ < groups[USED]:
            return False
    for id_ in ids:
        if change > 0:
            _retain(tiles, groups, np.int64(id_))
        else:
            _release(tiles, groups, np.int64(id_), pending)
    return True


@kernel
def recount(tiles: np.ndarray, groups: np.ndarray, ids: np.ndarray) -> None:
    """Count all references afresh, given that `ids` are all the frames in use, and free what nothing refers to."""
    pending = np.empty(_STACK, np.int64)
    zero_counts(tiles)
    zero_counts(groups)
    for id_ in ids:
        _retain(tiles, groups, np.int64(id_))
    for place in range(1, groups[USED]):
        for quarter in range(4 if count_at(groups, place) >= 0 else 0):
            _retain(tiles, groups, _quarter(groups, place, quarter))
    for sign, table in ((1, groups), (-1, tiles)):
        for place in range(1, table[USED]):
            if count_at(table, place) == 0:
                set_count(table, place, 1)
                _release(tiles, groups, sign * place, pending)


@kernel
def count_saved(tiles: np.ndarray, groups: np.ndarray, ids: np.ndarray, depth: int, levels: np.ndarray) -> bool:
    """Count the references in saved tables, and return whether `ids` lead through `depth` levels of groups to tiles.

    `levels` starts as zeros, and gets the level of each group that is in use, from 1 for whole frames.
    """
    for id_ in ids:
        if not 0 <= id_ < groups[USED]:
            return False
        _retain(tiles, groups, np.int64(id_))
        levels[id_] = id_ > 0
    for level in range(1, depth + 1):
        for place in range(1, groups[USED]):
            for quarter in range(4 if levels[place] == level else 0):
                id_ = _quarter(groups, place, quarter)
                if id_ > 0:
                    if level == depth or id_ >= groups[USED] or 0 < levels[id_] <= level:
                        return False
                    levels[id_] = level + 1
                elif id_ < 0 and (level < depth or -id_ >= tiles[USED]):
                    return False
                _retain(tiles, groups, id_)
    return True


@kernel
def find_or_add_all(tiles: np.ndarray, groups: np.ndarray, entries: np.ndarray, ids: np.ndarray) -> None:
    """Fill `ids` for rows of int32 that are all tiles or all groups. Their table must have room."""
    for row in range(len(entries)):
        entry = address_of(entries) + 4 * entries.shape[1] * row
        ids[row] = _tile_id(tiles, entry) if entries.shape[1] == 2 * TILE else _group_id(tiles, groups, entry)


@kernel
def encode(
    tiles: np.ndarray,
    groups: np.ndarray,
    homes: np.ndarray,
    corners: np.ndarray,
    scratch: np.ndarray,
    new_frames: np.ndarray,
    frames: np.ndarray,
    like: int,
    ids: np.ndarray,
) -> int:
    """Store `frames`, fill `ids`, and add to the count in `new_frames[0]`. Returns how many frames there was room for.

    Each frame is compared with the one before, and the first with frame `like`. Only what differs is looked up.
    `corners` are the `places` of the tiles. `scratch` has int32s for one tile and then one tree.
    """
    _, height, width = frames.shape
    tile, tree = address_of(scratch), scratch[2 * TILE :]
    tile_ids = tree[-1 - len(corners) :]
    tree[:] = 0
    if 0 < like < groups[USED] and count_at(groups, like) > 0:
        tree[-1] = like
        for group in range(len(homes)):
            copy_bytes(address_of(tree) + 16 * group, entry_at(groups, max(tree[homes[group]], 0), GROUP), 16)

    for frame in range(len(frames)):
        if not (has_room(tiles, len(corners)) and has_room(groups, len(homes))):
            return frame
        # First the tiles, and then the groups from the lowest up, since each is made of the ids below it.
        for item in range(len(corners)):
            if corners[item] >= 0:
                new = address_of(frames) + frame * height * width + corners[item]
                old = entry_at(tiles, max(-tile_ids[item], 0), TILE)
                difference = np.uint64(0)
                for row in range(TILE):
                    difference |= load_word(new + row * width) ^ load_word(old + 8 * row)
                if difference:
                    for row in range(TILE):
                        store_word(tile + 8 * row, load_word(new + row * width))
                    tile_ids[item] = _tile_id(tiles, tile)
        for group in range(len(homes) - 1, -1, -1):
            quarters = address_of(tree) + 16 * group
            if not _holds(groups, max(tree[homes[group]], 0), quarters, GROUP):
                tree[homes[group]] = _group_id(tiles, groups, quarters)
        ids[frame] = tree[-1]
        new_frames[0] += tree[-1] > 0 and count_at(groups, np.int64(tree[-1])) == 0
        _retain(tiles, groups, np.int64(tree[-1]))
    return len(frames)


@kernel
def _decoding_order(ids: np.ndarray) -> np.ndarray:
    """Positions in `ids`, with repeats moved behind their twin, and along with them the frames that followed."""
    after = np.full(len(ids) + 1, -1)  # a linked list, which starts at after[-1]
    seen = np.full(1024, -1)  # where each id was last seen, by its low bits
    for frame in range(len(ids)):
        twin = seen[ids[frame] & 1023]
        before = twin if twin >= 0 and ids[twin] == ids[frame] else frame - 1
        after[frame], after[before] = after[before], frame
        seen[ids[frame] & 1023] = frame
    order, frame = np.empty(len(ids), np.int64), -1
    for step in range(len(ids)):
        order[step] = frame = after[frame]
    return order


@helper
def _entry(table: np.ndarray, used: int, place: int, words: int) -> int:
    """The address of an entry, or of entry 0 if there is none. So a wrong id can spoil a frame, but not the process."""
    return entry_at(table, np.int64(place) if np.uint32(place) < used else 0, words)


@helper
def _descend(groups: np.ndarray, used: int, places: np.ndarray, changes: np.ndarray, below: np.ndarray) -> np.int64:
    """From the squares that changed, list their quarters that did in `below`, and return how many those are.

    A change is a row of three: its frame and its square's place in one number, its new id, and its id in the frame
    before. The ids are replaced by the addresses of their entries here.
    """
    for index in range(len(changes)):  # The entries lie all over the table, so ask for them all before using any.
        changes[index, 1] = _entry(groups, used, changes[index, 1], GROUP)
        changes[index, 2] = _entry(groups, used, changes[index, 2], GROUP)
        prefetch(changes[index, 1])
    count = np.uint64(0)
    for index in range(len(changes)):
        where, new, old = changes[index, 0], changes[index, 1], changes[index, 2]
        frame, first_quarter = where & ~_PLACE, np.uint64(4 * (where & _PLACE))
        for quarter in range(4):
            # Each is written, and kept only by being counted. A branch here would often be mispredicted.
            place = places[first_quarter + np.uint64(quarter)]
            new_id, old_id = load_int32(new + 4 * quarter), load_int32(old + 4 * quarter)
            below[count, 0], below[count, 1], below[count, 2] = frame | place, new_id, old_id
            count += np.uint64((new_id != old_id) & (place >= 0))
    return np.int64(count)


@threaded_kernel
def decode(
    tiles: np.ndarray, groups: np.ndarray, places: np.ndarray, levels: int, ids: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with frames. Each starts as a copy of the one decoded before, and gets only the tiles that differ."""
    _, height, width = out.shape
    used_tiles, used_groups = tiles[USED], groups[USED]
    frames, order = out.reshape(len(out), height * width), _decoding_order(ids)
    lists = np.empty((2, min(len(ids), _BATCH) * len(places) + 1, 3), np.int64)  # for this level and the next
    before, id_before = np.zeros(height * width, np.uint8), 0
    for start in range(0, len(ids), _BATCH):
        batch = order[start : start + _BATCH]
        count = np.int64(0)
        for frame in batch:
            change = lists[0, count]
            change[0], change[1], change[2] = frame << 32, ids[frame], id_before
            count += ids[frame] != id_before
            id_before = ids[frame]
        for level in range(levels):
            count = _descend(groups, used_groups, places, lists[level % 2, :count], lists[(level + 1) % 2])

        # The changes are now tiles, in the order of their frames.
        changes = lists[levels % 2, :count]
        first = last = np.uint64(0)
        for frame in batch:
            while last < len(changes) and changes[last, 0] >> 32 == frame:  # They arrive while the frame is copied.
                tile = changes[last, 1] = _entry(tiles, used_tiles, -changes[last, 1], TILE)
                prefetch(tile)
                prefetch(tile + 8 * TILE - 1)
                last += np.uint64(1)
            pixels = frames[frame]
            for at in range(len(pixels)):
                pixels[at] = before[at]
            for index in range(first, last):
                corner, tile = address_of(pixels) + (changes[index, 0] & _PLACE), changes[index, 1]
                for row in range(TILE):
                    store_word(corner + row * width, load_word(tile + 8 * row))
            before, first = pixels, last
