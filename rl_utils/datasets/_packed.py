"""A dataset whose rows can be read in any order, and holding one in memory."""

import zlib
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from tqdm import tqdm

from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.codecs import Codec
from rl_utils.compressed_array._pool import POOL_CODECS
from rl_utils.datasets import _file
from rl_utils.datasets._dataset import CHUNK_ROWS, Chunk, Dataset, spans
from rl_utils.datasets._file import FILE_COMPRESSION
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._share import Share
from rl_utils.errors import UserError
from rl_utils.frames import FrameStore, TileStore, check_compression, frame_store

KEYS = {"observations": "keys", "next_observations": "next_keys"}
COLUMNS = {
    "keys": "q",
    "next_keys": "q",
    "actions": "q",
    "rewards": "f",
    "terminations": "?",
    "truncations": "?",
    "has_next": "?",
    "episode_starts": "?",
}
NUMBERS = tuple(name for name in COLUMNS if name not in KEYS.values())


class Packed(Dataset):
    """`columns` has one array for each field of `Chunk`, but `keys` and `next_keys` into `clips` for the frames."""

    format = "cleanrl-compressed"

    def __init__(self, path: Path, origin: Origin, clips: FrameStore, columns: dict[str, np.ndarray]) -> None:
        super().__init__(path, origin, len(columns["keys"]))
        self.clips, self.columns = clips, columns

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.clips.shape

    @property
    def nbytes(self) -> int:
        return self.clips.nbytes + sum(column.nbytes for column in self.columns.values())

    @property
    def fingerprint(self) -> int:
        """A quick checksum, whatever the compression: of the actions, and of a few observations."""
        samples = self.take(np.arange(0, len(self), max(len(self) // 16, 1)), ["observations"])["observations"]
        return zlib.crc32(samples.data, self._checksum_of_actions())

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Together they cover every field of every row."""
        return {"sample": self.fingerprint, "numbers": self._checksum_of(NUMBERS), "pictures": self._checksum_of(KEYS)}

    def has_checksums(self, saved: dict[str, int]) -> bool:
        """Whether this is the data that gave those, though it may have been converted since."""
        own = self.checksums
        if "pictures" in saved and "pictures" not in own:
            own = own | {"pictures": self._checksum_of(KEYS)}
        return all(own[name] == saved[name] for name in own.keys() & saved.keys())

    @property
    def action_range(self) -> tuple[int, int]:
        """The lowest action and the highest."""
        return int(self.columns["actions"].min()), int(self.columns["actions"].max())

    def column(self, name: str) -> np.ndarray:
        """A copy of one of `columns`."""
        return self.columns[name].copy()

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        """These fields of `Chunk`, or columns, at the given rows. Frames come as a store's `read_for` gives them."""
        return read_frames(self.clips, {name: self.columns[KEYS.get(name, name)][rows] for name in names}, device)

    def held_as(self, compression: str, fraction: float) -> "Packed | None":
        """What `pack` would give, if that can be had without decoding any frame."""
        if fraction != 1 or compression in POOL_CODECS or not isinstance(self.clips, ClipStore):
            return None
        recoded = self.clips.recoded(Codec(compression))
        return Packed(self.path, self.origin, recoded, self.columns) if recoded else None

    def save(self, path: str | PathLike[str]) -> None:
        """Write our own format: versioned, checksummed and lossless."""
        clips = self._empty_store()
        with _file.writing(Path(path), self.origin, clips.shape, clips.codec, overwrite=True) as file:
            self.write_to(file)

    def write_to(self, file: _file.BlockFile) -> None:
        file.add_chunks(self, self._empty_store())

    def _empty_store(self) -> ClipStore:
        compression = FILE_COMPRESSION if isinstance(self.clips, TileStore) else self.clips.codec.name
        return _file.file_store(self.observation_shape, compression)

    def _checksum_of(self, names: Collection[str]) -> int:
        checksum = 0
        for start, stop in spans(len(self), CHUNK_ROWS if "observations" in names else 20_000):
            for values in self.take(np.arange(start, stop), list(names)).values():
                checksum = isal_zlib.crc32(np.ascontiguousarray(values).data, checksum)
        return checksum

    def _checksum_of_actions(self) -> int:
        return zlib.crc32(self.columns["actions"].data)

    def _chunks(self) -> Iterator[Chunk]:
        for start, stop in spans(len(self)):
            yield Chunk(**self.take(np.arange(start, stop), Chunk._fields))


def read_frames(clips: FrameStore, taken: dict[str, Any], device: Any) -> dict[str, Any]:
    """Replace the keys under the names of observations with their frames. One read serves both, which share clips."""
    pictures = [name for name in taken if name in KEYS]
    if not pictures:
        return taken
    return taken | dict(zip(pictures, clips.read_for(device, [taken[name] for name in pictures]), strict=True))


def from_old_file(path: Path, content: dict[str, Any]) -> Packed:
    """The content of a file of version 1 or 2."""
    layout = content["clips"]["layout"]
    _file.check_shape(layout["shape"])
    clips = ClipStore(layout["shape"], np.uint8, layout["codec"])
    clips.load_state_dict(content["clips"])
    columns = {name: content["columns"][name] for name in COLUMNS}
    if any(column.shape != columns["keys"].shape[:1] or column.dtype != COLUMNS[n] for n, column in columns.items()):
        raise UserError("its columns are damaged")
    return Packed(path, Origin(**content["origin"]), clips, columns)


class Stream:
    """Packs the rows of one env, in time order, into a store that other streams may share."""

    def __init__(self, clips: FrameStore) -> None:
        self._clips, self._key = clips, NO_KEY
        self._columns: list[Any] = [array(code.replace("?", "B")) for code in COLUMNS.values()]

    def add(self, chunk: Chunk) -> None:
        keys, next_keys, *others = self._columns
        for obs, next_obs in zip(chunk.observations, chunk.next_observations, strict=True):
            key, self._key, _ = self._clips.add(self._key, obs, next_obs, ended=False)
            keys.append(key)
            next_keys.append(self._key)
        for column, name in zip(others, list(COLUMNS)[2:], strict=True):
            column.frombytes(np.asarray(getattr(chunk, name), COLUMNS[name]).tobytes())

    def finish(self) -> dict[str, np.ndarray]:
        self._clips.close(self._key)
        return {
            n: np.frombuffer(column, code) for (n, code), column in zip(COLUMNS.items(), self._columns, strict=True)
        }


def pack(dataset: Dataset, compression: str = FILE_COMPRESSION, fraction: float = 1.0) -> Packed:
    """Compress an evenly spread `fraction` of a dataset. A file of ours that has this codec stays on disk."""
    if isinstance(dataset, Packed) and (held := dataset.held_as(check_compression(compression), fraction)):
        return held
    return pack_into(frame_store(dataset.observation_shape, np.uint8, compression), dataset, fraction)


def pack_into(clips: FrameStore, dataset: Dataset, fraction: float) -> Packed:
    """`pack`, into a store that may hold other datasets too."""
    if isinstance(dataset, Packed) and fraction != 1 and (view := dataset.held_as(FILE_COMPRESSION, fraction)):
        dataset, fraction = view, 1  # Only the rows that are kept are read.
    stream, share, done = Stream(clips), Share(len(dataset), fraction), 0
    episode = kept_episode = 0
    with tqdm(
        desc=f"reading {dataset.path.name}", total=len(dataset), unit=" rows", unit_scale=True, disable=None
    ) as bar:
        for chunk in dataset:
            kept = share.keeps(np.arange(done, done + len(chunk.actions)))
            episodes = episode + np.cumsum(chunk.episode_starts)
            if kept.any():  # an episode whose first row is dropped starts at its first kept row
                chunk = chunk if kept.all() else Chunk._make(field[kept] for field in chunk)
                stream.add(chunk._replace(episode_starts=np.diff(episodes[kept], prepend=kept_episode) > 0))
                kept_episode = episodes[kept][-1]
            episode, done = episodes[-1], done + len(kept)
            bar.update(len(kept))
    return Packed(dataset.path, dataset.origin, clips, stream.finish())
