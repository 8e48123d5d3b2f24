"""Blocks, the unit in which a .clips file is written, checked and read: a clip, and the rows that lie in it.

| number of rows, one byte | a `ROW` for each | the clip, through its codec |
"""

import struct
from typing import Any

import numpy as np

from rl_utils.codecs import Codec
from rl_utils.compressed_array import spans
from rl_utils.datasets._dataset import Chunk, SlidingChunk
from rl_utils.errors import UserError

# `first` and `next_first` say at which frame of the clip the observation and the next one begin.
ROW = np.dtype([("actions", "<i4"), ("rewards", "<f4"), ("flags", "u1"), ("first", "u1"), ("next_first", "u1")])
_ROW = struct.Struct("<ifBBB")
FLAGS = ("terminations", "truncations", "has_next", "episode_starts")  # from the lowest bit up

# A clip begins with a whole stack. It is full after 32 more frames, or after 8 if it has grown by so many bytes.
_FEWEST_FRAMES, MOST_FRAMES = 8, 32
_BYTE_BUDGET, _DELTA_BYTE_BUDGET = 4096, 2048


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


class Coding:
    """What the blocks of one section of a file have in common."""

    def __init__(self, shape: tuple[int, ...], codec: str) -> None:
        self.shape, self.codec, self.frame_bytes = tuple(shape), Codec(codec), shape[1] * shape[2]
        self.references = spans.References(self.frame_bytes)

    def check(self, observations: np.ndarray) -> np.ndarray:
        if (observations.shape[1:], observations.dtype) != (self.shape, np.uint8):
            found = f"{observations.dtype} of shape {observations.shape[1:]}"
            raise UserError(f"expected uint8 observations of shape {self.shape}, got {found}")
        return observations


class BlockMaker:
    """Turns the rows of one env, in time order, into `blocks`."""

    def __init__(self, coding: Coding) -> None:
        self.blocks: list[bytes] = []
        self._coding = coding
        self._scratch = np.empty(spans.most_bytes(max(coding.shape[0], MOST_FRAMES), coding.frame_bytes), np.uint8)
        self._table, self._clip = bytearray(), bytearray()
        self._stack = b""  # the clip's newest stack
        self._place = 0  # where in the clip that stack begins
        self._budget = 0  # the length at which the clip is full

    def continues_with(self, obs: np.ndarray) -> bool:
        """Whether this is the last row's next observation."""
        return obs.tobytes() == self._stack

    def add(self, obs: np.ndarray, next_obs: np.ndarray, action: int, reward: float, flags: int) -> None:
        if self._is_full() or not self.continues_with(obs):
            self.end_block()
            self._begin_clip(obs.tobytes())
        place, stack, frame_bytes = self._place, next_obs.tobytes(), self._coding.frame_bytes
        slides = stack.startswith(memoryview(self._stack)[frame_bytes:])
        self._code(self._stack, stack, first_byte=len(stack) - frame_bytes if slides else 0)
        self._place += 1 if slides else len(next_obs)
        self._table += _ROW.pack(action, reward, flags, place, self._place)

    def add_chunk(self, chunk: Chunk) -> None:
        """`add` for each row, but quicker: most rows only bring one new frame, and those are coded together."""
        rows, next_stacks = rows_of(chunk), chunk.next_observations
        self._coding.check(chunk.observations)
        self._coding.check(next_stacks)
        firsts = [0] if isinstance(chunk, SlidingChunk) else self._rows_that_do_not_slide(chunk)
        for row, end in zip(firsts, [*firsts[1:], len(rows)], strict=True):
            while row < end:  # One row is added by itself, and those that slide after it fill the clip.
                self.add(*rows[row])
                row += 1
                if row == end or self._is_full():
                    continue
                frames = next_stacks[row:end][: MOST_FRAMES - self._place, -1].copy()
                frames = frames.reshape(len(frames), -1)
                newest, room = next_stacks[row - 1, -1].flatten(), self._budget - len(self._clip)
                taken, size = spans.encode_until(newest, frames, _FEWEST_FRAMES - self._place, room, self._scratch)
                for _, _, *numbers in rows[row : row + taken]:
                    self._table += _ROW.pack(*numbers, self._place, self._place + 1)
                    self._place += 1
                row += taken
                self._clip += self._scratch.data[:size]
                self._stack = next_stacks[row - 1].tobytes()

    def unfinished(self) -> list[bytes]:
        """The block that is still growing, as it would be if it ended now."""
        if not self._table:
            return []
        return [
            bytes([len(self._table) // ROW.itemsize]) + self._table + self._coding.codec.compress(bytes(self._clip))
        ]

    def end_block(self) -> None:
        self.blocks += self.unfinished()
        self._table, self._clip, self._stack = bytearray(), bytearray(), b""

    def take(self) -> list[bytes]:
        """The blocks that have ended since the last call."""
        blocks, self.blocks = self.blocks, []
        return blocks

    def state_dict(self) -> dict[str, Any]:
        clip = bytes(self._clip), self._stack, self._place, self._budget
        return {"blocks": list(self.blocks), "table": bytes(self._table), "clip": clip}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        clip, self._stack, self._place, self._budget = state["clip"]
        self.blocks, self._table, self._clip = list(state["blocks"]), bytearray(state["table"]), bytearray(clip)

    def _rows_that_do_not_slide(self, chunk: Chunk) -> list[int]:
        stacks, next_stacks = (
            np.ascontiguousarray(part).reshape(len(part), -1) for part in (chunk.observations, chunk.next_observations)
        )
        return np.flatnonzero(~spans.find_slides(stacks, next_stacks, self._coding.frame_bytes)).tolist()

    def _is_full(self) -> bool:
        return self._place >= MOST_FRAMES or (self._place >= _FEWEST_FRAMES and len(self._clip) >= self._budget)

    def _begin_clip(self, stack: bytes) -> None:
        references = self._coding.references
        self._clip.append(reference := references.pick(stack[-self._coding.frame_bytes :]))
        self._code(references.frames[reference].tobytes(), stack, first_byte=0)
        growth = _DELTA_BYTE_BUDGET if self._coding.codec.family == "delta" else _BYTE_BUDGET
        self._place, self._budget = 0, len(self._clip) + max(len(self._clip), growth)

    def _code(self, before: bytes, stack: bytes, first_byte: int) -> None:
        size = spans.encode(before, stack, first_byte, self._coding.frame_bytes, self._scratch)
        self._clip += self._scratch.data[:size]
        self._stack = stack
