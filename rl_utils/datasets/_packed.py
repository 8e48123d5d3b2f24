"""A dataset held in memory as clips. Saved as it is, this is our own file format."""

import dataclasses
import math
import zlib
from array import array
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rl_utils._files import archive
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.codecs import Codec
from rl_utils.compressed_array._pool import POOL_CODECS
from rl_utils.datasets._dataset import Chunk, Dataset, spans
from rl_utils.datasets._io import open_seekable
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError, one_line
from rl_utils.frames import FrameStore, check_compression, frame_store

_VERSION = 2  # version 1 has only stacks of 4, and the fields of Origin up to `recipe`
FILE_COMPRESSION = "zstd-3"
_MAX_OBSERVATION_BYTES = 2**26
_RUN_ROWS = 1000  # a fraction is taken in runs of up to this many rows, so that clips stay long
_COLUMNS = {
    "keys": "q",
    "next_keys": "q",
    "actions": "q",
    "rewards": "f",
    "terminations": "?",
    "truncations": "?",
    "has_next": "?",
    "episode_starts": "?",
}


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
        """A checksum that tells datasets apart, whatever their compression."""
        samples = self.clips.read(self.columns["keys"][:: max(len(self) // 16, 1)])
        return zlib.crc32(samples.data, zlib.crc32(self.columns["actions"].data))

    def save(self, path: str | PathLike[str]) -> None:
        """Write our own format: versioned, checksummed and lossless."""
        if not isinstance(self.clips, ClipStore):  # A file holds clips, never a pool.
            pack(self).save(path)
            return
        content = {
            "origin": dataclasses.asdict(self.origin),
            "clips": self.clips.state_dict(),
            "columns": self.columns,
        }
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            archive.write(Path(path), "dataset", _VERSION, content, deflate=True)
        except OSError as error:
            raise UserError(f"cannot write {path}: {one_line(error)}") from error

    def _chunks(self) -> Iterator[Chunk]:
        for start, stop in spans(len(self)):
            keys, next_keys, actions, rewards, *flags = (self.columns[name][start:stop].copy() for name in _COLUMNS)
            obs, next_obs = self.clips.read([keys, next_keys])
            yield Chunk(obs, actions, rewards, next_obs, *flags)


def file_store(shape: tuple[int, ...], compression: str) -> ClipStore:
    """A store that can be saved as a dataset. A file holds clips, so a pool's name gives the default codec."""
    is_pool = check_compression(compression) in POOL_CODECS
    return ClipStore(shape, np.uint8, FILE_COMPRESSION if is_pool else compression)


def load(path: Path) -> Packed:
    with open_seekable(path) as file:
        content = archive.read(path, "dataset", _VERSION, file)
    layout = content["clips"]["layout"]
    if len(layout["shape"]) != 3 or math.prod(layout["shape"]) > _MAX_OBSERVATION_BYTES:
        raise UserError(f"its observations have shape {layout['shape']}, which is no stack of frames")
    clips = ClipStore(layout["shape"], np.uint8, layout["codec"])
    clips.load_state_dict(content["clips"])
    columns = {name: content["columns"][name] for name in _COLUMNS}
    if any(column.shape != columns["keys"].shape[:1] or column.dtype != _COLUMNS[n] for n, column in columns.items()):
        raise UserError("its columns are damaged")
    return Packed(path, Origin(**content["origin"]), clips, columns)


class Stream:
    """Packs the rows of one env, in time order, into a store that other streams may share."""

    def __init__(self, clips: FrameStore) -> None:
        self._clips, self._key = clips, NO_KEY
        self._columns: list[Any] = [array(code.replace("?", "B")) for code in _COLUMNS.values()]

    def add(self, chunk: Chunk) -> None:
        keys, next_keys, *others = self._columns
        for obs, next_obs in zip(chunk.observations, chunk.next_observations, strict=True):
            key, self._key, _ = self._clips.add(self._key, obs, next_obs, ended=False)
            keys.append(key)
            next_keys.append(self._key)
        for column, name in zip(others, list(_COLUMNS)[2:], strict=True):
            column.frombytes(np.asarray(getattr(chunk, name), _COLUMNS[name]).tobytes())

    def finish(self) -> dict[str, np.ndarray]:
        self._clips.close(self._key)
        return {
            n: np.frombuffer(column, code) for (n, code), column in zip(_COLUMNS.items(), self._columns, strict=True)
        }


def _share(length: int, fraction: float) -> np.ndarray:
    """Which rows to keep: `fraction` of them, in runs spread evenly from the first row to the last."""
    count = max(round(length * fraction), 1)
    runs = -(-length // _RUN_ROWS)
    keep = np.zeros(length, bool)
    for run in range(runs):
        first = count * run // runs + (length - count) * run // runs
        keep[first : first + count * (run + 1) // runs - count * run // runs] = True
    return keep


def pack(dataset: Dataset, compression: str = FILE_COMPRESSION, fraction: float = 1.0) -> Packed:
    """Compress an evenly spread `fraction` of a dataset, a chunk at a time."""
    clips = frame_store(dataset.observation_shape, np.uint8, compression)
    if isinstance(dataset, Packed) and isinstance(dataset.clips, ClipStore) and isinstance(clips, ClipStore):
        # Clips can change their codec without their frames being decoded.
        recoded = dataset.clips.recoded(Codec(compression)) if fraction == 1 else None
        if recoded:
            return Packed(dataset.path, dataset.origin, recoded, dataset.columns)
    return pack_into(clips, dataset, fraction)


def pack_into(clips: FrameStore, dataset: Dataset, fraction: float) -> Packed:
    """`pack`, into a store that may hold other datasets too."""
    if not 0 < fraction <= 1:
        raise UserError(f"the fraction must be above 0 and at most 1, not {fraction}")
    stream, keep, done = Stream(clips), _share(len(dataset), fraction), 0
    episode = kept_episode = 0
    with tqdm(
        desc=f"reading {dataset.path.name}", total=len(dataset), unit=" rows", unit_scale=True, disable=None
    ) as bar:
        for chunk in dataset:
            kept = keep[done : done + len(chunk.actions)]
            episodes = episode + np.cumsum(chunk.episode_starts)
            if kept.any():  # an episode whose first row is dropped starts at its first kept row
                chunk = chunk if kept.all() else Chunk._make(field[kept] for field in chunk)
                stream.add(chunk._replace(episode_starts=np.diff(episodes[kept], prepend=kept_episode) > 0))
                kept_episode = episodes[kept][-1]
            episode, done = episodes[-1], done + len(kept)
            bar.update(len(kept))
    return Packed(dataset.path, dataset.origin, clips, stream.finish())
