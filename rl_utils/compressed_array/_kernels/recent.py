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
_USUAL_BYTES = 2**19  # of the frames that are matched at a time
_MOST_BYTES, _MOST_TRACKS = 2**27, 2**13  # of all tracks, unless a single write has more stacks than that
_MOST_ENVS = 2**15  # A write of more stacks is taken to span several steps.
_MANY_TRACKS = 512  # From here on, tracks grow by a quarter and no longer double.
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
def _nearest(stack: int, tracks: np.ndarray, used: np.ndarray, usual: int) -> int:
    """The track that begins most like this stack, among the first few and the `usual` one."""
    _, depth, size = tracks.shape
    best, least = -1, size + 1
    for candidate in range(min(len(used), _MOST_SEARCHED + 1)):
        track = candidate if candidate < _MOST_SEARCHED else usual
        if used[track] != _UNUSED:
            distance = _distance(stack, np.int64(tracks.ctypes.data) + track * depth * size, size)
            if distance < least or (distance == least and used[track] > used[best]):
                best, least = track, distance
    return best


@kernel
def match(
    frames: np.ndarray,
    first_row: int,
    tracks: np.ndarray,
    table: np.ndarray,
    forgotten: np.ndarray,
    fresh: np.ndarray,
    out: np.ndarray,
) -> tuple[int, bool]:
    """Give each frame its source, in `out[0]`. Copy the new ones to `fresh`, with what each follows, or 0, in `out[1]`.

    `first_row` is how many stacks of the same write came before these.
    Returns how many are new, and whether those are whole colour images, or whole stacks.
    """
    _, depth, size = tracks.shape
    held, hashes, used, usual = table[:-1, :depth], table[:-1, depth:-2], table[:-1, -2], table[:-1, -1]
    counters, sources, follows = table[-1], out[0], out[1]
    n_new, are_whole = 0, True
    for row in range(len(frames) // depth):
        stack, first = np.int64(frames.ctypes.data) + row * depth * size, row * depth
        env = (first_row + row) % len(usual)
        track, shift, near, first_hash = usual[env], depth, -1, 0  # Mostly it is the track that this row had last time.
        if used[track] != _UNUSED:
            shift = _shift(stack, np.int64(tracks.ctypes.data) + track * depth * size, depth, size)
        if shift == depth:
            first_hash = _hash(stack, size)
            track, shift = _search(stack, first_hash, tracks, hashes, used)
            near = _nearest(stack, tracks, used, usual[env]) if track < 0 and len(forgotten) > 1 else -1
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
        used[track], usual[env] = counters[_CLOCK], track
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


@kernel
def forget_freed(counts: np.ndarray, bits: int, table: np.ndarray) -> None:
    """Drop the tracks that have an id whose count, `counts[id >> bits]`, is zero.

    Unlike `forget`, it takes one pass however many ids were released, and keeps each track whose frames are still held.
    """
    for track in range(len(table) - 1):
        for place in range(table.shape[1] // 2 - 1 if table[track, -2] != _UNUSED else 0):
            id_ = table[track, place]
            if id_ != 0 and counts[id_ >> bits] == 0:
                table[track, -2] = _UNUSED


def are_too_few(table: np.ndarray) -> bool:
    """Whether stacks keep coming back after they have lost their track."""
    return table.item(-1, _RETURNS) > 32


class Recent:
    """The tracks of one pool. They hold no references, so each id must be released through `release`.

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
        self._forgotten = np.zeros(1, np.uint16)  # hashes of the frames of lost tracks
        self._allocate(0, 0)

    def add(self, pool: Any, frames: np.ndarray, depth: int) -> np.ndarray:
        """As `pool.add`, for contiguous uint8 frames that came from stacks of this depth."""
        if frames.nbytes <= _USUAL_BYTES:
            return self._add_piece(pool, frames, depth, 0, len(frames) // depth)
        if not self._relies:
            return pool.add(frames, depth)
        envs = min(len(frames) // depth, _MOST_ENVS)
        if len(self._forgotten) < 4 * envs:  # A lost stack must be remembered until its env's turn in the next write.
            self._forgotten = np.zeros(4 * envs, np.uint16)
        length = depth * max(_USUAL_BYTES // (depth * self._frame_bytes), 1)
        starts = range(0, len(frames), length)
        return np.concatenate(
            [self._add_piece(pool, frames[at : at + length], depth, at // depth, envs) for at in starts]
        )

    def release(self, pool: Any, ids: np.ndarray) -> None:
        """As `pool.release`, for flat ids."""
        if self._relies:
            pool.release(ids, self._table)
        elif forget(ids, self._table):
            pool.release(ids)

    def _add_piece(self, pool: Any, frames: np.ndarray, depth: int, first_row: int, envs: int) -> np.ndarray:
        """`envs` is how many stacks the whole write has, each of which may be from an env of its own."""
        size = len(frames)
        count, tracks_depth, _ = self._tracks.shape
        if count <= size // depth or tracks_depth != depth or (self._relies and are_too_few(self._table)):
            self._grow(size // depth + 1, depth, envs)
        pool.tracked = len(self._tracks) * depth

        frames.setflags(write=False)  # Numba would compile once for read-only frames, and again for writable ones.
        fresh, found, ids = np.empty_like(frames), np.empty((2, size), np.int64), np.empty((2, size), np.int32)
        n_new, are_whole = match(frames, first_row, *self.arguments, fresh, found)
        if n_new == 0:
            pool.retain(ids := found[0].astype(np.int32))
            return ids
        resolve(found, pool.add(fresh[:n_new], depth if are_whole else 1, found[1, :n_new]), self._table, ids)
        pool.retain(ids[1])
        return ids[0]

    def _grow(self, wanted: int, depth: int, envs: int) -> None:
        tracks, table = self._tracks, self._table
        kept = len(tracks) if tracks.shape[1] == depth else 0
        count = max(wanted, kept)
        if are_too_few(table):
            enough = envs + envs // 8 + 1  # The spare ones are for episodes that begin.
            if kept < _MANY_TRACKS and envs < _MANY_TRACKS // 2:
                more = 2 * kept
            else:
                more = min(4 * kept, enough) if kept < enough else kept + kept // 4
            most = max(min(_MOST_TRACKS, _MOST_BYTES // (depth * self._frame_bytes)), enough)
            count = max(count, min(more, most))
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
        if self._relies:
            self._forgotten = np.zeros(max(32 * count + 512, len(self._forgotten)), np.uint16)
