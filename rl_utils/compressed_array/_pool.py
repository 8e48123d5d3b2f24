"""Tiles and residuals behind one set of ids. An id from 0 up is the tile pool's, and -n is the residual pool's place n.

Id 0 is a frame of zeros, which needs no reference.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._kernels.interleaving import interleave
from ._kernels.recent import forget, match, resolve
from ._kernels.threads import for_each, get_num_threads
from ._residuals.pool import ResidualPool
from ._tiles.choice import Chooser, look
from ._tiles.kernels import encode, retain
from ._tiles.pool import VERSIONS as _TILES_VERSIONS
from ._tiles.pool import TilePool, checksum
from ._torch.sending import distinct, send_stacks
from .compiling import kernel

_VERSION = 2  # of the saved form. Frames that are all in tiles are saved in the tile pool's own forms.
_PIECE_BYTES = 400_000  # Frames are decoded in pieces that fit in the processor's cache.
_BYTES_FOR_A_THREAD = {"tiles": 8_000_000, "residuals": 800_000}  # Each takes about a millisecond to decode.


def _colours(channels: int) -> int:
    """How many planes in a row may be the colours of one image, given the length of the axis that holds them."""
    return 3 if channels % 3 == 0 else 4 if channels % 4 == 0 else 1


class FramePool:
    """Frames of `height` rows by `width` bytes. Their `dtype` only guides the compression.

    Each id that `add` or `restore` returns holds one reference to its frame, which `release` gives up. One thread at
    a time may change the pool, while others read frames that are not being released. If a change does not finish,
    every frame stays as it was, but `recount` must come before the next change. `Pool` documents each method.
    """

    def __init__(self, height: int, width: int, dtype: DTypeLike, codec: str) -> None:
        self.height, self.width, self.dtype, self.codec = height, width, np.dtype(dtype), codec
        self.tracked = 0  # how many of the latest frames `recent.py` keeps: a new frame can follow only those

    def read(self, ids: np.ndarray, channels: int = 1) -> np.ndarray:
        raise NotImplementedError

    def write_row(self, frames: np.ndarray, target: np.ndarray, recent: Any) -> bool:
        """`Family.write` into the flat `target`, in less time. If it returns False, the array is as it was."""
        return False

    def read_channels_last(self, ids: np.ndarray, channels: int, itemsize: int) -> np.ndarray:
        """Fresh uint8 images, one for each `channels` ids, whose pixels of `itemsize` bytes lie side by side."""
        out = np.empty((ids.size // channels, channels * self.height * self.width), np.uint8)
        self._read_in_pieces(ids.reshape(-1, channels), lambda rows, planes: interleave(planes, out, rows, itemsize))
        return out

    def tensor(self, ids: np.ndarray, device: Any, channels: int = 1) -> Any:
        """`read`, as a tensor on a torch device."""
        ids, places = distinct(ids)
        return send_stacks(device, self.read(ids, channels), places)

    def _read_in_pieces(self, images: np.ndarray, put: Any) -> None:
        """Decode rows of ids, and hand each piece to `put(rows, planes)`, with planes as (rows, channels, bytes)."""
        count, channels = images.shape
        put(np.arange(count), self.read(images, channels).reshape(count, channels, self.height * self.width))


class Pool(FramePool):
    def __init__(self, height: int, width: int, dtype: DTypeLike, codec: str) -> None:
        super().__init__(height, width, dtype, codec)
        self._tiles = TilePool(height, width)
        self._residual_pool: ResidualPool | None = None
        self._chooser = Chooser(self._tiles, self.dtype)
        sampled = self._chooser.sampled[: None if codec == "auto" else 0]
        is_usual = self.dtype == np.uint8 and min(height, width) >= 24
        self._arguments = (*self._tiles.arguments, sampled) if is_usual else None
        self._takes_tiles = False  # Did all the latest frames go into tiles?

    @property
    def nbytes(self) -> int:
        return self._tiles.nbytes + (self._residual_pool.nbytes if self._residual_pool else 0)

    @property
    def _residuals(self) -> ResidualPool:
        """It is made by the first write that needs it, and Atari's frames never do."""
        if self._residual_pool is None:
            self._residual_pool = ResidualPool(self.height, self.width, self.dtype.itemsize)
        return self._residual_pool

    def add(self, frames: np.ndarray, channels: int = 1, follows: np.ndarray | None = None) -> np.ndarray:
        """The ids of contiguous uint8 frames (count, height, width), which came from an axis of length `channels`.

        Naming the frames that they follow in time, as `recent.py` does, only saves time here.
        """
        like = follows.item(0) if follows is not None and 0 < follows.item(0) < 2**31 else 0
        frames, colours = frames.view(), _colours(channels)
        frames.setflags(write=False)  # Numba would compile once for read-only frames, and again for writable ones.
        length = colours * max(min(64, 4_000_000 // (self.height * self.width)), 1)
        if len(frames) <= length:
            return self._add_piece(frames, colours, like)
        starts = range(0, len(frames), length)
        return np.concatenate([self._add_piece(frames[start : start + length], colours, like) for start in starts])

    def write_row(self, frames: np.ndarray, target: np.ndarray, recent: Any) -> bool:
        return bool(self._takes_tiles and self._arguments and _write_tiles(frames, target, recent, self._arguments))

    def retain(self, ids: np.ndarray) -> None:
        """Take one more reference for each id."""
        tile_ids, places = self._split(ids)
        self._tiles.retain(tile_ids)
        if places is not None:
            self._residuals.retain(places)

    def release(self, ids: np.ndarray) -> None:
        tile_ids, places = self._split(ids)
        self._tiles.release(tile_ids)
        if places is not None:
            self._residuals.release(places)

    def recount(self, ids: np.ndarray) -> None:
        """Take these ids to be all the references that there are, and free the rest."""
        tile_ids, places = self._split(ids)
        self._tiles.recount(tile_ids)
        if places is not None:
            self._residuals.recount(places)

    def read(self, ids: np.ndarray, channels: int = 1) -> np.ndarray:
        """Fresh uint8 frames (ids.size, height, width), which belong on an axis of length `channels`."""
        out = np.empty((ids.size, self.height, self.width), np.uint8)
        ids = ids.ravel()
        if out.nbytes > _PIECE_BYTES and self._has_residuals(ids):
            colours = _colours(channels) if ids.size % _colours(channels) == 0 else 1
            if ids.max() >= 0:
                self._tiles.decode(ids, out)

            def read_piece(images: np.ndarray) -> None:
                rows = (images[:, None] * colours + np.arange(colours)).ravel()
                self._residuals.decode(-ids[rows], out, rows)

            for_each(read_piece, self._pieces(ids.reshape(-1, colours), 4 * _PIECE_BYTES), self._threads_for(ids))
        elif out.nbytes > _BYTES_FOR_A_THREAD["tiles"]:
            threads = self._threads_for(ids)
            parts = [slice(len(ids) * part // threads, len(ids) * (part + 1) // threads) for part in range(threads)]
            for_each(lambda part: self._tiles.decode(ids[part], out[part]), parts, threads)
        else:
            self._decode(ids, out)
        return out

    def tensor(self, ids: np.ndarray, device: Any, channels: int = 1) -> Any:
        """The device decodes tiles itself, and residuals are sent decoded."""
        return super().tensor(ids, device, channels) if self._has_residuals(ids) else self._tiles.tensor(ids, device)

    def save(self, ids: np.ndarray, alone: bool = False) -> dict[str, Any]:
        """A snapshot of these frames. `TilePool.save` explains `alone`."""
        if not self._has_residuals(ids):
            return self._tiles.save(ids, alone)
        is_residual = ids < 0
        return {
            "version": _VERSION,
            "frame": (self.height, self.width),
            "is_residual": is_residual,
            "tiles": self._tiles.save(ids[~is_residual], alone),
            "residuals": self._residuals.save(-ids[is_residual]),
            "checksum": checksum(is_residual),
        }

    def fits(self, state: dict[str, Any]) -> bool:
        """Whether this pool can take the frames of a snapshot as they are."""
        return state["version"] in (*_TILES_VERSIONS, _VERSION)

    def restore(self, state: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
        """Add the frames of a snapshot that `fits`, and return their new ids. A damaged one changes nothing."""
        damaged = ValueError("the saved frames are damaged")
        if state["version"] in _TILES_VERSIONS:
            if np.shape(state.get("ids", ())) != shape:
                raise damaged
            return self._tiles.restore(state)

        is_residual, tiles, residuals = np.asarray(state.get("is_residual")), state.get("tiles"), state.get("residuals")
        if (is_residual.shape, is_residual.dtype) != (shape, bool) or checksum(is_residual) != state.get("checksum"):
            raise damaged
        if not (isinstance(tiles, dict) and isinstance(residuals, dict)):
            raise damaged
        self._residuals.check(residuals)
        n_residuals = is_residual.sum()
        n_tiled = is_residual.size - n_residuals
        if np.shape(tiles.get("ids", ())) != (n_tiled,) or residuals["places"].shape != (n_residuals,):
            raise damaged
        ids = np.empty(shape, np.int32)
        ids[~is_residual] = self._tiles.restore(tiles)
        ids[is_residual] = -self._residuals.restore(residuals)
        return ids

    def _add_piece(self, frames: np.ndarray, colours: int, like: int) -> np.ndarray:
        for_tiles = self._chooser.for_tiles(frames) if self.codec == "auto" else self.codec == "tiles"
        self._takes_tiles = for_tiles is True
        if for_tiles is True:
            return self._tiles.add(frames, like)
        if for_tiles is False:
            return -self._residuals.add(frames, colours)
        ids, others = np.empty(len(frames), np.int32), frames[~for_tiles]
        others.setflags(write=False)
        ids[for_tiles] = self._tiles.add(frames[for_tiles], like)
        ids[~for_tiles] = -self._residuals.add(others, colours)
        return ids

    def _has_residuals(self, ids: np.ndarray) -> bool:
        return self._residual_pool is not None and ids.min(initial=0) < 0

    def _split(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The tile pool's ids and the residual pool's places, each with 0 for the other's."""
        if self._residual_pool is None:
            return ids, None
        ids = np.reshape(ids, -1)
        return np.maximum(ids, 0), np.maximum(-ids, 0)

    def _decode(self, ids: np.ndarray, out: np.ndarray) -> None:
        has_residuals = self._has_residuals(ids)
        if not has_residuals or ids.max() >= 0:
            self._tiles.decode(ids, out)
        if has_residuals:
            self._residuals.decode(-ids, out)

    def _threads_for(self, ids: np.ndarray) -> int:
        enough = _BYTES_FOR_A_THREAD["residuals" if self._has_residuals(ids) else "tiles"]
        return max(min(get_num_threads(), ids.size * self.height * self.width // enough), 1)

    def _pieces(self, images: np.ndarray, size: int) -> list[np.ndarray]:
        """The numbers of these rows of ids. Equal ones mostly fall into one piece, where they are decoded once."""
        count, channels = images.shape
        length = max(size // (channels * self.height * self.width), 1)
        if count <= length:
            return [np.arange(count)] if count else []
        order = images[:, -1].argsort()
        lasts = images[order, -1]
        # A piece ends where the images change, unless that makes it far too long.
        ends = np.maximum(lasts.searchsorted(lasts[length::length]), np.arange(0, count - length, length) + 1)
        return np.split(order, np.unique(ends))

    def _read_in_pieces(self, images: np.ndarray, put: Any) -> None:
        def read_piece(rows: np.ndarray) -> None:
            planes = np.empty((len(rows) * images.shape[1], self.height, self.width), np.uint8)
            self._decode(images[rows].reshape(-1), planes)
            put(rows, planes.reshape(len(rows), images.shape[1], -1))

        for_each(read_piece, self._pieces(images, _PIECE_BYTES), self._threads_for(images))


@kernel
def _write_tiles(frames: np.ndarray, target: np.ndarray, recent: Any, pool: Any) -> bool:
    """Store the frames, and put their ids into the flat `target`. If it returns False, the array is as it was.

    This is the commonest write, `a[i] = stacks` into tiles, as one kernel: Python's calls would take as long as its
    work. It takes the steps of `Family.write`, and leaves whatever is unusual to that method.
    """
    tracks, table, forgotten = recent
    tiles, groups, homes, corners, scratch, frames_written, sampled = pool
    size = len(frames)
    if size >= len(tracks) * tracks.shape[1] or target.min() < 0 or table[:-1, : tracks.shape[1]].min() < 0:
        return False  # There are too few tracks, or residuals take part.

    fresh, found, ids = np.empty_like(frames), np.empty((2, size), np.int64), np.empty((2, size), np.int32)
    n_new, _ = match(frames, 0, tracks, table, forgotten, fresh, found)
    new_ids, stored = np.empty(n_new, np.int32), 0
    if n_new and (len(sampled) == 0 or look(fresh[:n_new], sampled, np.empty(n_new, np.bool_)) == n_new):
        like = found[1, 0] if found[1, 0] < 2**31 else 0
        stored = encode(tiles, groups, homes, corners, scratch, frames_written, fresh[:n_new], like, new_ids)
    if stored < n_new:  # Some belong in residuals, or the tables must grow first.
        retain(tiles, groups, new_ids[:stored], -1)
        table[:-1, : tracks.shape[1]], table[:-1, -2] = 0, -1
        return False

    resolve(found, new_ids, table, ids)
    retain(tiles, groups, ids[1], 1)
    old = target.copy()
    target[:] = ids[0]
    if forget(old, table):
        retain(tiles, groups, old, -1)
    return True
