"""Writing a .clips file: the blocks, and then an index of them."""

import dataclasses
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import isal_zlib

from rl_utils._files import archive
from rl_utils.codecs import check_compression
from rl_utils.compressed_array import POOL_CODECS
from rl_utils.datasets._clips.blocks import ROW, BlockMaker, Coding, field, tables
from rl_utils.datasets._clips.indexed import COLUMNS, ROWS_AT_ONCE
from rl_utils.datasets._dataset import Chunk
from rl_utils.datasets._io import new_file
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._stacks import MAX_STACK
from rl_utils.errors import UserError

KIND, VERSION = "dataset", 4
FILE_COMPRESSION = "zstd-3"
# Each flag's value in most rows. The index lists the other rows, so that episodes are known without reading a block.
USUAL = {"terminations": False, "truncations": False, "has_next": True, "episode_starts": False}
_MAX_OBSERVATION_BYTES = 2**26
_MAX_ROWS = 2**32 - 1
_BLOCKS_AT_ONCE = 4096


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or shape[0] > MAX_STACK or np.prod(shape, dtype=float) > _MAX_OBSERVATION_BYTES:
        raise UserError(f"the observations have shape {shape}, which is no stack of up to {MAX_STACK} frames")


def new_coding(shape: tuple[int, ...], compression: str) -> Coding:
    """A file always holds clips of differences, whichever way of storing frames is asked for."""
    check_shape(shape)
    name = check_compression(compression)
    return Coding(shape, FILE_COMPRESSION if name in POOL_CODECS else "delta" if name == "none" else name)


class _NumbersChecksum:
    """What a dataset's checksum `numbers` will be, from rows that come in pieces of any length."""

    def __init__(self) -> None:
        self._checksum = 0
        self._rest = np.empty(0, ROW)  # the rows after the last whole span

    def add(self, table: np.ndarray) -> None:
        self._rest = np.concatenate((self._rest, table))
        while len(self._rest) >= ROWS_AT_ONCE:
            self._checksum = self._followed_by(self._rest[:ROWS_AT_ONCE])
            self._rest = self._rest[ROWS_AT_ONCE:]

    def value(self) -> int:
        return self._followed_by(self._rest)

    def _followed_by(self, span: np.ndarray) -> int:
        checksum = self._checksum
        for name in COLUMNS:
            checksum = isal_zlib.crc32(field(span, name).data, checksum)
        return checksum


class BlockWriter:
    """Takes blocks, and keeps only their index in memory. A *section* is a run of blocks with the same references."""

    def __init__(self, member: IO[bytes]) -> None:
        self._member = member
        self._sizes, self._checksums, self._counts = array("I"), array("I"), array("B")
        self._unusual: dict[str, list[np.ndarray]] = {name: [] for name in USUAL}
        self._actions_checksum, self._numbers_checksum = 0, _NumbersChecksum()
        self._action_range: list[int] = []
        self._references: list[np.ndarray] = []
        self._section_ends: list[int] = []
        self._waiting: list[bytes] = []
        self._rows = 0

    def add(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            self._waiting.append(block)
            if len(self._waiting) == _BLOCKS_AT_ONCE:
                self._write_waiting()

    def end_section(self, references: np.ndarray) -> None:
        """Give the references that the blocks since the last such call were coded against."""
        self._write_waiting()
        self._references.append(references)
        self._section_ends.append(len(self._sizes))

    def add_chunks(self, chunks: Iterable[Chunk], coding: Coding) -> None:
        """Code these rows with a new coding, as one section."""
        maker = BlockMaker(coding)
        for chunk in chunks:
            maker.add_chunk(chunk)
            self.add(maker.take())
        maker.end_block()
        self.add(maker.take())
        self.end_section(coding.references.frames)

    def index(self) -> dict[str, Any]:
        if self._rows == 0:
            raise UserError("a dataset needs at least one transition")
        return {
            "sizes": np.array(self._sizes, np.uint32),
            "checksums": np.array(self._checksums, np.uint32),
            "counts": np.array(self._counts, np.uint8),
            "unusual": {name: np.concatenate(rows) for name, rows in self._unusual.items()},
            "actions_checksum": self._actions_checksum,
            "numbers_checksum": self._numbers_checksum.value(),
            "action_range": tuple(self._action_range),
            "references": np.concatenate(self._references),
            "section_references": np.array([len(references) for references in self._references], np.int64),
            "section_ends": np.array(self._section_ends, np.int64),
        }

    def _write_waiting(self) -> None:
        blocks, self._waiting = self._waiting, []
        if not blocks:
            return
        self._member.write(b"".join(blocks))
        self._sizes.extend(map(len, blocks))
        self._checksums.extend(map(zlib.crc32, blocks))
        self._counts.extend(block[0] for block in blocks)
        table = tables(blocks)
        if self._rows + len(table) > _MAX_ROWS:
            raise UserError(f"one file holds at most {_MAX_ROWS:,} transitions: write a folder of several")
        for name, usual in USUAL.items():
            self._unusual[name].append((self._rows + np.flatnonzero(field(table, name) != usual)).astype("u4"))
        self._numbers_checksum.add(table)
        actions = field(table, "actions")
        self._actions_checksum = zlib.crc32(actions.data, self._actions_checksum)
        extremes = [*self._action_range, int(actions.min()), int(actions.max())]
        self._action_range = [min(extremes), max(extremes)]
        self._rows += len(table)


@contextmanager
def new_clips_file(
    path: Path, origin: Origin, shape: tuple[int, ...], codec: Any, overwrite: bool = False
) -> Iterator[BlockWriter]:
    content = {"origin": dataclasses.asdict(origin), "shape": tuple(shape), "codec": codec.name}
    with new_file(path, overwrite) as file, archive.streaming(file, KIND, VERSION, "blocks.bin", content) as member:
        writer = BlockWriter(member)
        yield writer
        content |= writer.index()
