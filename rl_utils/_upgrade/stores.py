"""Reading the frame stores of releases up to 0.3, in which each stored stack had an integer *key*."""

from typing import Any

import numpy as np

from rl_utils.codecs import Codec, as_user_error
from rl_utils.compressed_array import CompressedArray, load_together, spans
from rl_utils.errors import UserError

_KEY_BITS = 32  # A clip store's key is `clip << 32 | the place of the stack's first frame`.
_MOST_FRAMES = 512  # in a clip


class OpenClip:
    """As a pickle holds it."""

    data: bytearray


class ClipStore:
    """Each clip began with a whole stack. `open` has the numbers of those whose episode went on."""

    def __init__(self, state: dict[str, Any]) -> None:
        layout = state["layout"]
        self.shape, self.dtype, self._axis = tuple(layout["shape"]), np.dtype(layout["dtype"]), layout["axis"]
        self._codec, self._clips, self._references = Codec(layout["codec"]), state["clips"], state["references"]
        self.codec = self._codec.name
        self._open = {number: bytes(clip[0]) for number, clip in state["open"].items()}
        self._depth = 1 if self._axis is None else self.shape[self._axis]
        self._frame_bytes = int(np.prod(self.shape)) * self.dtype.itemsize // self._depth
        if self._references.shape[1:] != (self._frame_bytes,) or self._references.dtype != np.uint8:
            raise UserError("the saved clips are damaged")

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "_stack_axis" not in pickled:  # It is today's, from within a dataset that was pickled again.
            vars(self).update(pickled)
            return
        layout = {name: pickled[name] for name in ("shape", "dtype")}
        layout |= {"axis": pickled["_stack_axis"], "codec": pickled["_codec"].name}
        opened = {number: (clip.data,) for number, clip in pickled["_open"].items()}
        ClipStore.__init__(
            self, {"layout": layout, "clips": pickled["_clips"], "references": pickled["_references"], "open": opened}
        )

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._clips)) + self._references.nbytes

    def is_open(self, key: int) -> bool:
        return key >> _KEY_BITS in self._open

    def read(self, keys: np.ndarray) -> np.ndarray:
        frames = (keys.reshape(-1, 1) + np.arange(self._depth)).ravel()
        order, numbers = spans.in_order(frames, _KEY_BITS)
        out = np.empty((len(frames), self._frame_bytes), np.uint8)
        with as_user_error():
            if len(numbers) and not 0 <= numbers[0] <= numbers[-1] < len(self._clips):
                raise ValueError("a key names a clip that is not in the store")
            limit = spans.most_bytes(_MOST_FRAMES, self._frame_bytes)
            clips = {n: self._open.get(n) or self._codec.decompress(self._clips[n], limit) for n in numbers.tolist()}
            if self._codec.family == "none":
                for row, key in enumerate(frames.tolist()):
                    number, place = divmod(key, 1 << _KEY_BITS)
                    out[row] = np.frombuffer(clips[number], np.uint8, self._frame_bytes, place * self._frame_bytes)
            else:
                references, bases = np.ascontiguousarray(self._references), np.zeros(len(clips), np.int64)
                spans.decode(list(clips.values()), references, bases, frames, _KEY_BITS, order, out)
        stacks = out.view(self.dtype).reshape(keys.size, self._depth, -1)
        return (stacks.swapaxes(1, 2) if self._axis == -1 else stacks).reshape(*keys.shape, *self.shape)


class TileStore:
    """Its clips were rows of frame ids, 16 stacks long, and a key was the place of a stack's first id."""

    def __init__(self, *layout: Any) -> None:
        """A pickle passes the layout, which its state repeats."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout" not in state:
            vars(self).update(state)
            return
        layout = state["layout"]
        self.shape, self.dtype, self.codec = tuple(layout["shape"]), np.dtype(layout["dtype"]), layout["codec"]
        self._channels_last = layout["channels_last"]
        self._planar = (1, 1, *self.shape)
        if self._channels_last:
            self._planar = (*self.shape[:-3], self.shape[-1], *self.shape[-3:-1])
        self._depth = int(np.prod(self._planar[:-2]))
        self._open, self._firsts = set(state["open"]), np.cumsum(state["lengths"]) - state["lengths"]
        shape = (int(state["lengths"].sum()), *self._planar[-2:])
        self._frames = CompressedArray(shape, self.dtype, frame_axes=(-2, -1), codec=self.codec)
        with as_user_error():
            layout = self._frames.state_dict()["array"]
            load_together({"frames": self._frames}, [{"arrays": {"frames": layout}, "frames": state["frames"]}])

    @property
    def nbytes(self) -> int:
        return self._frames.nbytes

    def is_open(self, key: int) -> bool:
        return key // (16 * self._depth) in self._open

    def read(self, keys: np.ndarray) -> np.ndarray:
        keys = np.asarray(keys)
        clips, places = np.divmod(keys.reshape(-1, 1), 16 * self._depth)
        stacks = self._frames[self._firsts[clips] + places + np.arange(self._depth)].reshape(-1, *self._planar)
        return (np.moveaxis(stacks, -3, -1) if self._channels_last else stacks).reshape(*keys.shape, *self.shape)


def open_store(saved: Any) -> Any:
    """From a store's saved state, or from the store itself if it was unpickled."""
    if not isinstance(saved, dict):
        return saved
    if "clips" in saved:
        return ClipStore(saved)
    store = TileStore()
    store.__setstate__(saved)
    return store


class KeyedPictures:
    """The observations and next observations of an old dataset, read as one array. Pickles name this class."""

    codec = None

    def __init__(self, store: Any, columns: dict[str, np.ndarray]) -> None:
        self._store, self._keys = open_store(store), np.stack((columns["keys"], columns["next_keys"]), axis=1)
        self.shape = (*self._keys.shape, *self._store.shape)
        self.nbytes = self._store.nbytes + self._keys.nbytes
        if self._keys.dtype != np.int64 or self._keys.ndim != 2 or self._store.dtype != np.uint8:
            raise UserError("its columns are damaged")

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._store.read(self._keys[index])
