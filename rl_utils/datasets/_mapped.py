"""Our own files, read in place: memory holds an index, and each batch reads the blocks that it needs."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rl_utils._files import archive
from rl_utils._files.random_access import RandomAccess
from rl_utils._upgrade.stores import KeyedPictures
from rl_utils.codecs import Codec
from rl_utils.compressed_array import POOL_CODECS, distinct, send_stacks
from rl_utils.compressed_array import spans as clip_spans
from rl_utils.datasets import _blocks, _file, _packed
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import open_seekable
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._packed import Packed
from rl_utils.datasets._share import Share
from rl_utils.errors import UserError

_ROWS_AT_ONCE = 20_000  # in a pass over a whole file
_FIRST_FRAME = {"observations": "first", "next_observations": "next_first"}
_KEY_BITS = 32


def load(path: Path) -> Packed:
    """A file of any version. One from before version 3 is loaded whole."""
    file = open_seekable(path)
    try:
        content = archive.read(path, "dataset", _file.VERSION, file)
        if "clips" not in content:
            return Mapped(path, BlocksOnDisk(path, file, content), content)
    except BaseException:
        file.close()
        raise
    file.close()
    _file.check_shape(content["clips"]["layout"]["shape"])
    pictures, columns = KeyedPictures(content["clips"], content["columns"]), content["columns"]
    return Packed(path, Origin(**content["origin"]), pictures, {name: columns[name] for name in _packed.COLUMNS})


class BlocksOnDisk:
    """A file's blocks. A stack's key is `block << 32 | the place of its first frame`."""

    def __init__(self, path: Path, file: IO[bytes], index: dict[str, Any]) -> None:
        _file.check_shape(index["shape"])
        self.shape, self.dtype, self.codec = tuple(index["shape"]), np.dtype(np.uint8), Codec(index["codec"])
        self.observation_nbytes = int(np.prod(self.shape))
        self.references = np.array(index["references"], np.uint8, order="C")
        self._path, self._file = path, RandomAccess(file)
        self._sizes, self._checksums = index["sizes"], index["checksums"]
        self._starts = _firsts(self._sizes, np.int64)
        self._starts += index["start"]
        self.first_rows = _firsts(index["counts"], np.uint32)
        self.section_ends = index["section_ends"]
        self._section_bases = _firsts(index["section_references"], np.int64)
        # The kernel checks the coded bytes itself, but relies on the size of a reference.
        if self.references.shape[1:] != (self.observation_nbytes // self.shape[0],) or not (
            len(self._sizes) == len(self._checksums) == len(self.first_rows) == self.section_ends[-1]
        ):
            raise UserError(f"{path} has a damaged index")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, np.ndarray))

    def only(self, wanted: np.ndarray) -> "BlocksOnDisk":
        """The same file, with only these blocks in its index. They are numbered anew."""
        other = copy.copy(self)
        for name in ("_sizes", "_checksums", "_starts", "first_rows"):
            setattr(other, name, getattr(self, name)[wanted])
        other.section_ends = wanted.searchsorted(self.section_ends)
        return other

    def numbers_of(self, rows: np.ndarray) -> np.ndarray:
        """The block that each of these rows of the file is in."""
        return self.first_rows.searchsorted(rows.astype(np.uint32), side="right") - 1

    def read(self, numbers: np.ndarray) -> list[bytes]:
        """Each is checked whenever it is read, so a file that changes while it is open is noticed too."""
        with reading(self._path):
            blocks = list(map(self._file.read, self._starts[numbers].tolist(), self._sizes[numbers].tolist()))
        if list(map(zlib.crc32, blocks)) != self._checksums[numbers].tolist():
            raise UserError(f"{self._path} is damaged, or was changed or shortened after it was opened")
        return blocks

    def sections(self) -> Iterator[tuple[Iterator[bytes], np.ndarray]]:
        """The blocks and the references of each section."""
        bases = [*self._section_bases, len(self.references)]
        for number, (first, end) in enumerate(zip([0, *self.section_ends], self.section_ends, strict=False)):
            pieces = (self.read(np.arange(first + start, first + stop)) for start, stop in spans(end - first))
            yield (block for piece in pieces for block in piece), self.references[bases[number] : bases[number + 1]]

    def decode(self, keys: np.ndarray, numbers: np.ndarray, blocks: list[bytes], device: Any) -> Any:
        """The stacks at these keys, from the blocks that they name, which are given in ascending order."""
        depth, frame_bytes = self.shape[0], self.references.shape[1]
        clips = [block[_blocks.table_end(block) :] for block in blocks]
        bases = self._section_bases[self.section_ends.searchsorted(numbers, side="right")]
        frames = (keys.reshape(-1, 1) + np.arange(depth)).ravel()
        on_host = torch.device(device).type == "cpu"
        frames, places = (frames, frames) if on_host else distinct(frames)
        out = np.empty((len(frames), *self.shape[1:]), np.uint8)
        limit = clip_spans.most_bytes(_blocks.MOST_FRAMES + 2 * depth, frame_bytes)
        with reading(self._path):
            clips = self.codec.decompress_each(clips, limit)
            clip_spans.decode(clips, self.references, bases, frames, _KEY_BITS, frames.argsort(), out)
        return (out if on_host else send_stacks(device, out, places)).reshape(keys.shape + self.shape)


def _firsts(lengths: np.ndarray, dtype: type) -> np.ndarray:
    """Where each of these pieces begins, if they are laid end to end."""
    firsts: np.ndarray = np.zeros(len(lengths), dtype)
    firsts[1:] = lengths[:-1]
    return np.cumsum(firsts, out=firsts)


class Mapped(Packed):
    """A file of version 3, or an evenly spread share of one. A pickle of it holds only the path."""

    def __init__(self, path: Path, blocks: BlocksOnDisk, index: dict[str, Any]) -> None:
        length = int(index["counts"].sum(dtype=np.int64))
        super(Packed, self).__init__(path, Origin(**index["origin"]), length)
        self.blocks = blocks
        self._absolute_path = path.absolute()
        self._content = zlib.crc32(index["checksums"])
        self._unusual: dict[str, np.ndarray] = index["unusual"]  # for each flag, the rows that differ from most
        self._action_range, self._actions_checksum = index["action_range"], index["actions_checksum"]
        self._share: Share | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        fraction = self._share.fraction if self._share else 1.0
        return _reopen, (self._absolute_path, self._content, fraction), {"origin": self.origin}

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.blocks.shape

    @property
    def nbytes(self) -> int:
        """The memory that the index takes."""
        return self.blocks.nbytes + sum(rows.nbytes for rows in self._unusual.values())

    @property
    def action_range(self) -> tuple[int, int]:
        return self._action_range

    @property
    def section_starts(self) -> list[int]:
        """The rows at which the files that were converted into this one begin."""
        firsts, ends = self.blocks.first_rows, self.blocks.section_ends
        return sorted({0, *firsts[ends[ends < len(firsts)]].tolist()})

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Decoding every picture would take minutes. The blocks that hold them have checksums already."""
        blocks = zlib.crc32(self.blocks.references.data, self._content)
        return {"sample": self.fingerprint, "numbers": self._checksum_of(_packed.COLUMNS), "blocks": blocks}

    def column(self, name: str) -> np.ndarray:
        if name not in self._unusual:
            return np.concatenate([piece[name] for piece in self._pieces([name])])
        flags = np.full(len(self), _file.USUAL[name])
        flags[self._unusual[name]] = not _file.USUAL[name]
        return flags

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        in_file = self._share.source_rows(rows) if self._share else rows
        own_numbers = self.blocks.numbers_of(in_file)
        numbers = np.unique(own_numbers)
        blocks = self.blocks.read(numbers)
        counts = np.array([block[0] for block in blocks], np.int64)
        in_tables = (counts.cumsum() - counts)[numbers.searchsorted(own_numbers)]
        table = _blocks.tables(blocks)[in_tables + in_file - self.blocks.first_rows[own_numbers]]

        taken = {}
        for name in names:
            if name in _FIRST_FRAME:
                taken[name] = own_numbers << _KEY_BITS | table[_FIRST_FRAME[name]]
            elif name == "episode_starts" and self._share:  # The file's own flag may be on a row that was dropped.
                starts = self._unusual[name]
                taken[name] = starts.searchsorted(rows, side="right") > starts.searchsorted(rows)
            else:
                taken[name] = _blocks.field(table, name)
        if pictures := [name for name in names if name in _packed.PICTURES]:
            stacks = self.blocks.decode(np.array([taken[name] for name in pictures]), numbers, blocks, device)
            taken.update(zip(pictures, stacks, strict=True))
        return taken

    def held_as(self, compression: str, fraction: float) -> Packed | None:
        if compression in POOL_CODECS[1:] or (
            compression != "auto" and Codec(compression).family != self.blocks.codec.family
        ):
            return None
        if fraction == 1:
            return self
        return None if self._share else self._shared(Share(len(self), fraction))

    def _file_coding(self) -> _blocks.Coding:
        return _file.coding(self.observation_shape, self.blocks.codec.name)

    def write_to(self, file: _file.BlockFile) -> None:
        if self._share:
            super().write_to(file)
            return
        for blocks, references in self.blocks.sections():
            file.add(blocks)
            file.end_section(references)

    def _shared(self, share: Share) -> "Mapped":
        """A view of these rows. Nothing is read but the index, of which it keeps its own part."""
        view = object.__new__(Mapped)
        vars(view).update({name: value for name, value in vars(self).items() if name != "checksums"})
        view._share, view._length, view._actions_checksum = share, len(share), None
        view._unusual = {name: share.kept(rows) for name, rows in self._unusual.items()}
        view._unusual["episode_starts"] = share.next_kept(self._unusual["episode_starts"])
        edges = np.zeros(len(self.blocks.first_rows) + 1, np.int8)  # A run adds 1 at its first block, until its last.
        np.add.at(edges, self.blocks.numbers_of(share.firsts), 1)
        np.add.at(edges, self.blocks.numbers_of(share.firsts + share.lengths - 1) + 1, -1)
        view.blocks = self.blocks.only(np.flatnonzero(np.cumsum(edges, out=edges)))
        return view

    def _checksum_of_actions(self) -> int:
        if self._actions_checksum is None:
            checksum = 0
            for piece in self._pieces(["actions"]):
                checksum = zlib.crc32(piece["actions"].data, checksum)
            self._actions_checksum = checksum
        return self._actions_checksum

    def _pieces(self, names: list[str]) -> Iterator[dict[str, np.ndarray]]:
        return (self.take(np.arange(start, stop), names) for start, stop in spans(len(self), _ROWS_AT_ONCE))


def _reopen(path: Path, content: int, fraction: float) -> Packed:
    with reading(path):
        dataset = load(path)
    if not isinstance(dataset, Mapped) or dataset._content != content:
        raise UserError(f"{path} has changed since this dataset was pickled")
    return dataset if fraction == 1 else dataset._shared(Share(len(dataset), fraction))
