"""Finding what a write has in common with the writes just before it.

A *stack* is the frames along the last axis outside the image. Of an Atari transition's two stacks, seven frames in
eight were in the write before. So the latest stack of each env is kept plain, as a *track*, and a new stack is first
compared with those, at each shift. Only the frames that are left go to the pool, each with the frame that it follows.

    track      a b c d
    new stack    b c d e      b, c and d keep their ids. e is new, and follows d.

A frame's *source* is its id, or NEW plus its place among the new frames of this write.
"""

from typing import Any

import numpy as np

from ..compiling import helper, kernel
from .memory import copy_bytes, load_word, same_bytes

NEW = 2**32
_UNUSED = -1  # in place of the time at which a track was last used
_USUAL_BYTES, _MOST_BYTES, _MOST_TRACKS = 2**19, 2**27, 2**13
_MOST_SEARCHED = 128  # tracks, for the one that is nearest to a stack that continues none
_CLOCK, _RETURNS = range(2)  # the counters: stacks so far, and how many of late came back after losing their track


@helper
def _hash(address: int, size: int) -> Any:
    """It only picks candidates, so a weighted sum will do, which the compiler vectorises."""
    total = np.uint64(size)
    for word in range(size // 8):
        value = load_word(address + 8 * word)
        total += (value * np.uint64(2 * word + 1)) ^ (value >> np.uint64(32))
    return np.int64(total * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1))


@helper
def _distance(one: int, other: int, size: int) -> int:
    """How many words differ."""
    count = 0
    for word in range(size // 8):
        count += load_word(one + 8 * word) != load_word(other + 8 * word)
    return count


@helper
def _shift(stack: int, track: int, depth: int, size: int) -> int:
    """By how many frames the stack at one address has moved on from the track at the other. At most by all."""
    for shift in range(depth):
        if same_bytes(stack, track + shift * size, (depth - shift) * size):
            return shift
    return depth


@helper
def _search(stack: int, first_hash: int, tracks: np.ndarray, hashes: np.ndarray, used: np.ndarray) -> Any:
    """The track that a stack has moved on from the least, and by how much. Or else -1."""
    _, depth, size = tracks.shape
    best, least = -1, depth
    for track in range(len(used)):
        has_it = False
        for place in range(least):
            has_it |= hashes[track, place] == first_hash
        if has_it and used[track] != _UNUSED:
            shift = _shift(stack, np.int64(tracks.ctypes.data) + track * depth * size, depth, size)
            if shift < least:
                best, least = track, shift
    return best, least


@helper
def _nearest(stack: int, tracks: np.ndarray, used: np.ndarray) -> int:
    _, depth, size = tracks.shape
    best, least = -1, size + 1
    for track in range(min(len(used), _MOST_SEARCHED)):
        if used[track] != _UNUSED:
            distance = _distance(stack, np.int64(tracks.ctypes.data) + track * depth * size, size)
            if distance < least or (distance == least and used[track] > used[best]):
                best, least = track, distance
    return best


@kernel
def match(
    frames: np.ndarray, tracks: np.ndarray, table: np.ndarray, forgotten: np.ndarray, fresh: np.ndarray, out: np.ndarray
) -> tuple[int, bool]:
    """Give each frame its source, in `out[0]`. Copy the new ones to `fresh`, with what each follows, or 0, in `out[1]`.

    Returns how many are new, and whether those are whole colour images, or whole stacks.
    """
    _, depth, size = tracks.shape
    held, hashes, used, usual = table[:-1, :depth], table[:-1, depth:-2], table[:-1, -2], table[:-1, -1]
    counters, sources, follows = table[-1], out[0], out[1]
    n_new, are_whole = 0, True
    for row in range(len(frames) // depth):
        stack, first = np.int64(frames.ctypes.data) + row * depth * size, row * depth
        track, shift, near, first_hash = usual[row], depth, -1, 0  # Mostly it is the track that this row had last time.
        if used[track] != _UNUSED:
            shift = _shift(stack, np.int64(tracks.ctypes.data) + track * depth * size, depth, size)
        if shift == depth:
            first_hash = _hash(stack, size)
            track, shift = _search(stack, first_hash, tracks, hashes, used)
            near = _nearest(stack, tracks, used) if track < 0 and len(forgotten) > 1 else -1
        are_whole &= shift == depth or (shift % 3 == 0 and depth % 3 == 0) or shift == 0
        for place in range(depth):
            if place < depth - shift:
                sources[first + place] = held[track, place + shift]
                continue
            frame = stack + place * size
            if near >= 0 and place and same_bytes(frame, frame - size, size):  # as in a gray image kept in colour
                sources[first + place] = sources[first + place - 1]
                continue
            if track >= 0:  # It follows the same colour of the image before.
                follows[n_new] = held[track, place]
            else:  # Its stack may begin an episode, or be a single image. So it follows whichever frame is nearer.
                follows[n_new] = sources[first + place - 1] if place else 0
                there = np.int64(tracks.ctypes.data) + (near * depth + place) * size
                if near >= 0 and (not place or _distance(frame, there, size) < _distance(frame, frame - size, size)):
                    follows[n_new] = held[near, place]
            copy_bytes(np.int64(fresh.ctypes.data) + n_new * size, frame, size)
            sources[first + place] = NEW + n_new
            n_new += 1

        counters[_CLOCK] += 1
        # An image that merely recurs in an episode also comes back. But then the other stacks of its write are found.
        counters[_RETURNS] = max(counters[_RETURNS] - (8 if shift == 0 else 1), 0)
        if track < 0:
            counters[_RETURNS] += 8 * (forgotten[first_hash % len(forgotten)] == np.uint16(first_hash >> 32))
            track = used.argmin()
            for place in range(min(depth, 4)):
                forgotten[hashes[track, place] % len(forgotten)] = np.uint16(hashes[track, place] >> 32)
        if shift:
            copy_bytes(np.int64(tracks.ctypes.data) + track * depth * size, stack, depth * size)
            for place in range(depth):
                is_new = place >= depth - shift
                hashes[track, place] = _hash(stack + place * size, size) if is_new else hashes[track, place + shift]
                held[track, place] = sources[first + place]
        used[track], usual[row] = counters[_CLOCK], track
    return n_new, are_whole


@kernel
def resolve(sources: np.ndarray, new_ids: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Turn sources into ids, in `out[0]`. `out[1]` has 0 where a new frame first comes, as it has a reference."""
    seen = 0
    for at in range(sources.shape[1]):
        source = sources[0, at]
        out[0, at] = out[1, at] = new_ids[source - NEW] if source >= NEW else source
        if source == NEW + seen:
            out[1, at] = 0
            seen += 1
    for track in range(len(table) - 1):
        for place in range(table.shape[1] // 2 - 1):
            if table[track, place] >= NEW:
                table[track, place] = new_ids[table[track, place] - NEW]


@kernel
def forget(ids: np.ndarray, table: np.ndarray) -> bool:
    """Drop the tracks that have any of these ids. Returns whether any of them is more than a frame of zeros."""
    is_any = False
    for id_ in ids:
        if id_ != 0:
            is_any = True
            if len(ids) * table.size > 2**23:  # Starting afresh is quicker than searching.
                table[:-1, -2] = _UNUSED
                break
            for track in range(len(table) - 1):
                for place in range(table.shape[1] // 2 - 1):
                    if table[track, place] == id_:
                        table[track, -2] = _UNUSED
    return is_any


def are_too_few(table: np.ndarray) -> bool:
    """Whether stacks keep coming back after they have lost their track."""
    return table.item(-1, _RETURNS) > 32


class Recent:
    """The tracks of one pool. They hold no references, so `forget` must be told of each id that is released.

    A pool that finds equal frames by itself needs them only for speed, and gets a few. One that `relies` on them
    gets more whenever stacks keep coming back after they have lost their track, as when many envs take turns.
    """

    def __init__(self, frame_bytes: int, relies: bool) -> None:
        self._frame_bytes, self._relies = frame_bytes, relies
        self.clear()

    @property
    def nbytes(self) -> int:
        """A few tracks are only room to work in, like a pool's scratch, and hold nothing that the pool lacks."""
        return self._tracks.nbytes + self._table.nbytes + self._forgotten.nbytes if self._relies else 0

    @property
    def arguments(self) -> tuple[np.ndarray, ...]:
        return self._tracks, self._table, self._forgotten

    def clear(self) -> None:
        self._allocate(0, 0)

    def add(self, pool: Any, frames: np.ndarray, depth: int) -> np.ndarray:
        """As `pool.add`, for contiguous uint8 frames that came from stacks of this depth."""
        size = len(frames)
        if frames.nbytes > _USUAL_BYTES and not self._relies:
            return pool.add(frames, depth)
        if frames.nbytes > _USUAL_BYTES and size > depth:
            length = depth * max(_USUAL_BYTES // (depth * self._frame_bytes), 1)
            return np.concatenate([self.add(pool, frames[at : at + length], depth) for at in range(0, size, length)])
        count, tracks_depth, _ = self._tracks.shape
        if count <= size // depth or tracks_depth != depth or (self._relies and are_too_few(self._table)):
            self._grow(size // depth + 1, depth)
        pool.tracked = len(self._tracks) * depth

        frames.setflags(write=False)  # Numba would compile once for read-only frames, and again for writable ones.
        fresh, found, ids = np.empty_like(frames), np.empty((2, size), np.int64), np.empty((2, size), np.int32)
        n_new, are_whole = match(frames, *self.arguments, fresh, found)
        if n_new == 0:
            pool.retain(ids := found[0].astype(np.int32))
            return ids
        resolve(found, pool.add(fresh[:n_new], depth if are_whole else 1, found[1, :n_new]), self._table, ids)
        pool.retain(ids[1])
        return ids[0]

    def forget(self, ids: np.ndarray) -> bool:
        """Returns whether there is anything to release."""
        return forget(ids, self._table)

    def _grow(self, wanted: int, depth: int) -> None:
        tracks, table = self._tracks, self._table
        kept = len(tracks) if tracks.shape[1] == depth else 0
        most = min(_MOST_TRACKS, _MOST_BYTES // (depth * self._frame_bytes))
        count = max(wanted, kept, min(2 * kept, most) if are_too_few(table) else 0)
        table[-1, _RETURNS] = 0
        if count > kept:
            self._allocate(count, depth)
            if kept:
                self._tracks[:kept], self._table[:kept], self._table[-1] = tracks, table[:-1], table[-1]

    def _allocate(self, count: int, depth: int) -> None:
        # A row has a track's sources, its hashes, when it was last used, and the track that this row of a write had.
        self._table = np.zeros((count + 1, 2 * depth + 2), np.int64)  # The last row has the counters.
        self._table[:-1, -2] = _UNUSED
        self._tracks = np.zeros((count, depth, self._frame_bytes), np.uint8)
        self._forgotten = np.zeros(32 * count + 512 if self._relies else 1, np.uint16)  # hashes of lost tracks' frames
