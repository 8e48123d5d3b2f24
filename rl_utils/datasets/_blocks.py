"""Blocks, the unit in which our own files are written, checked and read: a clip, and the rows that lie in it.

| number of rows, one byte | a `ROW` for each | the clip, through its codec |
"""

import struct
from typing import Any

import numpy as np

from rl_utils._kernels import spans
from rl_utils._kernels.spans import OFFSET_BITS
from rl_utils.clips import NO_KEY, ClipStore
from rl_utils.datasets._dataset import Chunk
from rl_utils.errors import UserError

# `first` and `next_first` say at which frame of the clip the observation and the next one begin.
ROW = np.dtype([("actions", "<i4"), ("rewards", "<f4"), ("flags", "u1"), ("first", "u1"), ("next_first", "u1")])
_ROW = struct.Struct("<ifBBB")
FLAGS = ("terminations", "truncations", "has_next", "episode_starts")  # from the lowest bit up
_OFFSET_MASK = (1 << OFFSET_BITS) - 1


def table_end(block: bytes) -> int:
    return 1 + block[0] * ROW.itemsize


def tables(blocks: list[bytes]) -> np.ndarray:
    """The rows of these blocks, end to end."""
    return np.frombuffer(b"".join([block[1 : table_end(block)] for block in blocks]), ROW)


def field(table: np.ndarray, name: str) -> np.ndarray:
    """One of a `Chunk`'s fields other than its frames, in its dtype."""
    if name in FLAGS:
        return table["flags"] & (1 << FLAGS.index(name)) != 0
    return table[name].astype(np.int64 if name == "actions" else np.float32)


def rows_of(chunk: Chunk) -> list[tuple[np.ndarray, np.ndarray, int, float, int]]:
    """The arguments of `BlockMaker.add` for each row."""
    actions = chunk.actions.tolist()
    if actions and not -(2**31) <= min(actions) <= max(actions) < 2**31:
        raise UserError(f"the actions go from {min(actions)} to {max(actions)}, which is more than a dataset holds")
    flags = np.packbits([getattr(chunk, name) for name in FLAGS], axis=0, bitorder="little")[0].tolist()
    return list(zip(chunk.observations, chunk.next_observations, actions, chunk.rewards.tolist(), flags, strict=True))


class BlockMaker:
    """Turns the rows of one env, in time order, into `blocks`. Several may share a store, and so its references."""

    def __init__(self, clips: ClipStore) -> None:
        self.blocks: list[bytes] = []
        self._clips, self._key, self._table = clips, NO_KEY, bytearray()

    def add(self, obs: np.ndarray, next_obs: np.ndarray, action: int, reward: float, flags: int) -> None:
        key = self._key
        if self._clips.is_full(key) or not self._clips.ends_with(key, obs):
            self.end_block()
            key = self._clips.start(obs)
        self._key = self._clips.append(key, next_obs)
        self._table += _ROW.pack(action, reward, flags, key & _OFFSET_MASK, self._key & _OFFSET_MASK)

    def continues_with(self, obs: np.ndarray) -> bool:
        """Whether this is the last row's next observation."""
        return self._clips.ends_with(self._key, obs)

    def add_chunk(self, chunk: Chunk) -> None:
        """`add` for each row, but quicker: most rows only bring one new frame, and those are coded together."""
        rows, count = rows_of(chunk), len(chunk.actions)
        stacks, next_stacks = (
            np.ascontiguousarray(self._clips.check(part, count)).reshape(count, -1)
            for part in (chunk.observations, chunk.next_observations)
        )
        frame_bytes = stacks.shape[1] // self._clips.shape[0]
        others = np.flatnonzero(~spans.find_slides(stacks, next_stacks, frame_bytes)).tolist()
        for row, end in zip(others, [*others[1:], count], strict=True):
            while row < end:  # One row is added by itself, and those that slide after it fill the clip.
                self.add(*rows[row])
                row += 1
                taken = self._clips.extend(self._key, next_stacks[row:end, -frame_bytes:]) if row < end else 0
                for offset, (_, _, *numbers) in enumerate(rows[row : row + taken], self._key & _OFFSET_MASK):
                    self._table += _ROW.pack(*numbers, offset, offset + 1)
                self._key += taken
                row += taken

    def unfinished(self) -> list[bytes]:
        """The block that is still growing, as it would be if it ended now."""
        if not self._table:
            return []
        return [bytes([len(self._table) // ROW.itemsize]) + self._table + self._clips.compressed(self._key)]

    def end_block(self) -> None:
        self.blocks += self.unfinished()
        for _ in range(len(self._table) // ROW.itemsize):
            self._clips.release(self._key)
        self._key, self._table = NO_KEY, bytearray()

    def take(self) -> list[bytes]:
        """The blocks that have ended since the last call."""
        blocks, self.blocks = self.blocks, []
        return blocks

    def state_dict(self) -> dict[str, Any]:
        return {"blocks": list(self.blocks), "key": self._key, "table": bytes(self._table)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.blocks, self._key, self._table = list(state["blocks"]), state["key"], bytearray(state["table"])
