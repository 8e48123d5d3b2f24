"""A queue of float32 vectors, such as states, in losslessly compressed blocks."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_utils._kernels import spans
from rl_utils.codecs import Codec
from rl_utils.errors import UserError

__all__ = ["RowStore"]

_BLOCK_BYTES, _MIN_BLOCK_ROWS = 16_384, 8
_BLOCK_OVERHEAD = sys.getsizeof(b"") + 24  # the object's header, malloc's, and the list's pointer


class RowStore:
    """Rows are numbered from 0 as they are appended, and keep their number when older ones are dropped."""

    def __init__(self, width: int, compression: str) -> None:
        self._codec = Codec(compression)
        self._width, self._row_bytes = width, 4 * width
        self._block_rows = max(_BLOCK_BYTES // self._row_bytes, _MIN_BLOCK_ROWS)
        self._blocks: list[bytes] = []
        self._first_block = 0  # the number of `_blocks[0]`
        self._tail = bytearray()  # plain rows that do not fill a block yet
        self.end = 0
        """The number that the next row will get."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._blocks)) + _BLOCK_OVERHEAD * len(self._blocks) + len(self._tail)

    def append(self, rows: ArrayLike) -> None:
        """Add one row, or an array of them."""
        rows = np.asarray(rows, np.float32).reshape(-1, self._width)
        self._tail += rows.tobytes()
        self.end += len(rows)
        size = self._block_rows * self._row_bytes
        while len(self._tail) >= size:
            self._blocks.append(self._pack(bytes(self._tail[:size])))
            del self._tail[:size]

    def drop_before(self, number: int) -> None:
        """Free the blocks whose rows all come before this one."""
        count = min(number, self.end) // self._block_rows - self._first_block
        if count > 0:
            del self._blocks[:count]
            self._first_block += count

    def read(self, numbers: ArrayLike) -> np.ndarray:
        """A fresh array of shape `(*numbers.shape, width)`."""
        numbers = np.asarray(numbers, np.int64)
        blocks, rows = np.divmod(numbers.ravel(), self._block_rows)
        blocks -= self._first_block
        if numbers.size and (blocks.min() < 0 or numbers.max() >= self.end):
            raise IndexError("that row has been dropped, or not yet appended")
        size, wanted, tail = self._row_bytes, blocks.tolist(), len(self._blocks)
        plain = {block: self._tail if block == tail else self._unpack(self._blocks[block]) for block in set(wanted)}
        pieces = [plain[block][at : at + size] for block, at in zip(wanted, (rows * size).tolist(), strict=True)]
        return np.frombuffer(bytearray().join(pieces), np.float32).reshape(*numbers.shape, self._width)

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "blocks": list(self._blocks),
            "first_block": self._first_block,
            "tail": bytes(self._tail),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self._layout():
            raise UserError(f"the saved rows are {state['layout']}, but this store holds {self._layout()}")
        self._blocks, self._tail = list(state["blocks"]), bytearray(state["tail"])
        self._first_block = state["first_block"]
        self.end = (self._first_block + len(self._blocks)) * self._block_rows + len(self._tail) // self._row_bytes

    def _layout(self) -> dict[str, Any]:
        return {"width": self._width, "block_rows": self._block_rows, "codec": self._codec.family}

    def _pack(self, block: bytes) -> bytes:
        if self._codec.family == "none":
            return block
        if self._codec.family == "delta":  # a clip of rows, whose reference is a row of zeros
            out = np.zeros(1 + self._block_rows * spans.worst_case(self._row_bytes), np.uint8)
            return out[: 1 + spans.encode(bytes(self._row_bytes), block, 0, self._row_bytes, out[1:])].tobytes()
        # Byte planes: only the sign and exponent bytes of floats repeat, so put those side by side.
        return self._codec.compress(np.frombuffer(block, np.uint8).reshape(-1, self._width, 4).T.tobytes())

    def _unpack(self, packed: bytes) -> bytes:
        if self._codec.family == "none":
            return packed
        if self._codec.family == "delta":
            out = np.empty((1, self._block_rows, self._row_bytes), np.uint8)
            zeros, first = np.zeros((1, self._row_bytes), np.uint8), np.zeros(1, np.int64)
            if not spans.decode(packed, np.array([len(packed)]), zeros, first, first, out):
                raise UserError("a block of rows is damaged")
            return out.tobytes()
        planes = self._codec.decompress(packed, self._block_rows * self._row_bytes)
        return np.frombuffer(planes, np.uint8).reshape(4, self._width, -1).T.tobytes()
