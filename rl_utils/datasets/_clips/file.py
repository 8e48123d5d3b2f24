"""A .clips file, read in place: memory holds an index, and each batch reads the blocks that it needs."""

import copy
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rl_utils._files import archive
from rl_utils._upgrade.datasets import has_blocks, numbers_checksum_in, read_without_blocks
from rl_utils.codecs import Codec
from rl_utils.compressed_array import POOL_CODECS, distinct, send_stacks
from rl_utils.compressed_array import spans as clip_spans
from rl_utils.datasets._clips.blocks import MOST_FRAMES, field, table_end, tables
from rl_utils.datasets._clips.indexed import IMAGES, ROWS_AT_ONCE, IndexedDataset, InMemory
from rl_utils.datasets._clips.share import Share
from rl_utils.datasets._clips.writing import KIND, USUAL, VERSION, BlockWriter, check_shape
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import RandomAccess, open_seekable
from rl_utils.datasets._origin import Origin
from rl_utils.errors import UserError

_FIRST_FRAME = {"observations": "first", "next_observations": "next_first"}
_KEY_BITS = 32


def open_clips(path: Path) -> "ClipsFile | InMemory":
    """A file of any version. One that has no blocks cannot be read in place, and is loaded whole."""
    file = open_seekable(path)
    try:
        content = archive.read(path, KIND, VERSION, file)
        if has_blocks(content):
            return ClipsFile(path, BlocksOnDisk(path, file, content), content)
    except BaseException:
        file.close()
        raise
    file.close()
    images, columns = read_without_blocks(content)
    check_shape(images.shape[2:])
    return InMemory(path, Origin(**content["origin"]), images, columns)


class BlocksOnDisk:
    """A file's blocks. A stack's key is `block << 32 | the place of its first frame`."""

    def __init__(self, path: Path, file: IO[bytes], index: dict[str, Any]) -> None:
        check_shape(index["shape"])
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
        clips = [block[table_end(block) :] for block in blocks]
        bases = self._section_bases[self.section_ends.searchsorted(numbers, side="right")]
        frames = (keys.reshape(-1, 1) + np.arange(depth)).ravel()
        on_cpu = torch.device(device).type == "cpu"
        frames, places = (frames, frames) if on_cpu else distinct(frames)
        out = np.empty((len(frames), *self.shape[1:]), np.uint8)
        limit = clip_spans.most_bytes(MOST_FRAMES + 2 * depth, frame_bytes)
        with reading(self._path):
            clips = self.codec.decompress_each(clips, limit)
            clip_spans.decode(clips, self.references, bases, frames, _KEY_BITS, frames.argsort(), out)
        return (out if on_cpu else send_stacks(device, out, places)).reshape(keys.shape + self.shape)


def _firsts(lengths: np.ndarray, dtype: type) -> np.ndarray:
    """Where each of these pieces begins, if they are laid end to end."""
    firsts: np.ndarray = np.zeros(len(lengths), dtype)
    firsts[1:] = lengths[:-1]
    return np.cumsum(firsts, out=firsts)


class ClipsFile(IndexedDataset):
    """A file, or an evenly spread share of one. A pickle of it holds only the path."""

    def __init__(self, path: Path, blocks: BlocksOnDisk, index: dict[str, Any]) -> None:
        length = int(index["counts"].sum(dtype=np.int64))
        super().__init__(path, Origin(**index["origin"]), length)
        self.blocks = blocks
        self._absolute_path = path.absolute()
        self._content = zlib.crc32(index["checksums"])
        self._unusual: dict[str, np.ndarray] = index["unusual"]  # for each flag, the rows that differ from most
        self._action_range, self._actions_checksum = index["action_range"], index["actions_checksum"]
        self._numbers_checksum = numbers_checksum_in(index)
        self.coding_checksums = {
            "blocks": zlib.crc32(blocks.references.data, self._content),
            "codec": zlib.crc32(blocks.codec.name.encode()),
        }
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
        """These come from the index, with no pass over the rows.

        `blocks` covers every field of every row: it is a checksum of the blocks' own, and a block that does not match
        its own is refused whenever it is read. `sample` and `numbers` only serve to know the data in another coding.
        """
        checksums = {"rows": len(self), **self.coding_checksums}
        if not self._share:
            checksums["sample"] = self.fingerprint
        if self._numbers_checksum is not None:
            checksums["numbers"] = self._numbers_checksum
        return checksums

    def column(self, name: str) -> np.ndarray:
        if name not in self._unusual:
            pieces = (self.take(np.arange(*span), [name]) for span in spans(len(self), ROWS_AT_ONCE))
            return np.concatenate([piece[name] for piece in pieces])
        flags = np.full(len(self), USUAL[name])
        flags[self._unusual[name]] = not USUAL[name]
        return flags

    def take(self, rows: np.ndarray, names: Sequence[str], device: Any = "cpu") -> dict[str, Any]:
        in_file = self._share.source_rows(rows) if self._share else rows
        own_numbers = self.blocks.numbers_of(in_file)
        numbers = np.unique(own_numbers)
        blocks = self.blocks.read(numbers)
        counts = np.array([block[0] for block in blocks], np.int64)
        in_tables = (counts.cumsum() - counts)[numbers.searchsorted(own_numbers)]
        table = tables(blocks)[in_tables + in_file - self.blocks.first_rows[own_numbers]]

        taken = {}
        for name in names:
            if name in _FIRST_FRAME:
                taken[name] = own_numbers << _KEY_BITS | table[_FIRST_FRAME[name]]
            elif name == "episode_starts" and self._share:  # The file's own flag may be on a row that was dropped.
                starts = self._unusual[name]
                taken[name] = starts.searchsorted(rows, side="right") > starts.searchsorted(rows)
            else:
                taken[name] = field(table, name)
        if images := [name for name in names if name in IMAGES]:
            stacks = self.blocks.decode(np.array([taken[name] for name in images]), numbers, blocks, device)
            taken.update(zip(images, stacks, strict=True))
        return taken

    def serves_as(self, compression: str) -> bool:
        """Whether the file, as it lies on disk, is compressed in the way that is asked for."""
        if self._share or compression in POOL_CODECS[1:]:
            return False
        return compression == "auto" or Codec(compression).family == self.blocks.codec.family

    def copy_to(self, writer: BlockWriter) -> None:
        """Without decoding any frame."""
        for blocks, references in self.blocks.sections():
            writer.add(blocks)
            writer.end_section(references)

    def share(self, fraction: float) -> "ClipsFile":
        """A view of an evenly spread fraction. Nothing is read but the index, of which it keeps its own part."""
        if fraction == 1:
            return self
        share = Share(len(self), fraction)
        view = object.__new__(ClipsFile)
        vars(view).update({name: value for name, value in vars(self).items() if name != "checksums"})
        view._share, view._length = share, len(share)
        view._actions_checksum = view._numbers_checksum = None  # The index has them only for the whole file.
        view._unusual = {name: share.kept(rows) for name, rows in self._unusual.items()}
        view._unusual["episode_starts"] = share.next_kept(self._unusual["episode_starts"])
        # Each run of rows adds 1 at its first block and takes it away after its last: the running sum marks them.
        edges = np.zeros(len(self.blocks.first_rows) + 1, np.int8)
        np.add.at(edges, self.blocks.numbers_of(share.firsts), 1)
        np.add.at(edges, self.blocks.numbers_of(share.firsts + share.lengths - 1) + 1, -1)
        view.blocks = self.blocks.only(np.flatnonzero(np.cumsum(edges, out=edges)))
        return view

    def _checksum_of_actions(self) -> int:
        if self._actions_checksum is None:
            self._actions_checksum = super()._checksum_of_actions()
        return self._actions_checksum

    def _checksum_of_numbers(self) -> int:
        return super()._checksum_of_numbers() if self._numbers_checksum is None else self._numbers_checksum

    def _may_be_recoded(self, saved: dict[str, int]) -> bool:
        """A file in place must keep its blocks, since nothing else that was saved covers every frame."""
        return False


def _reopen(path: Path, content: int, fraction: float) -> ClipsFile:
    with reading(path):
        dataset = open_clips(path)
    if not isinstance(dataset, ClipsFile) or dataset._content != content:
        raise UserError(f"{path} has changed since this dataset was pickled")
    return dataset.share(fraction)
