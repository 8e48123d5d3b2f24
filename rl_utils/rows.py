"""Queues of numbered rows: float32 vectors, such as states, in losslessly compressed blocks."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_utils._files.snapshots import Lent
from rl_utils.codecs import Codec, as_user_error
from rl_utils.compressed_array import POOL_CODECS, spans
from rl_utils.compressed_array.compiling import threaded_kernel
from rl_utils.errors import UserError

__all__ = ["NumberQueue", "RowStore", "row_store"]

_BLOCK_BYTES, _MIN_BLOCK_ROWS = 16_384, 8
_BLOCK_OVERHEAD = sys.getsizeof(b"") + 24  # the object's header, malloc's, and the list's pointer
_NOT_HELD = "that row has been dropped, or not yet appended"


class RowStore:
    """Rows are numbered from 0 as they are appended, and keep their number when older ones are dropped."""

    def __init__(self, width: int, compression: str) -> None:
        if str(compression).strip().lower() in POOL_CODECS:
            raise UserError(f"compression {compression!r} is for images, and these are vectors: choose none or zstd3")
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

    def __getitem__(self, numbers: ArrayLike) -> np.ndarray:
        return self.read(numbers)

    def __setitem__(self, numbers: ArrayLike, rows: ArrayLike) -> None:
        """A compressed block cannot change, so the numbers must be the next ones."""
        if np.ravel(numbers).tolist() != list(range(self.end, self.end + np.size(rows) // self._width)):
            raise IndexError(f"rows are written in order, and the next one is number {self.end}")
        self.append(rows)

    def drop_before(self, number: int) -> None:
        """Free the blocks whose rows all come before this one."""
        count = min(number, self.end) // self._block_rows - self._first_block
        if count > 0:
            del self._blocks[:count]
            self._first_block += count

    def read(self, numbers: ArrayLike) -> np.ndarray:
        """A fresh array of shape `(*numbers.shape, width)`."""
        numbers = np.asarray(numbers, np.int64)
        plain: dict[int, Any] = {len(self._blocks): self._tail}  # Each block is unpacked only once.
        first, size, pieces = self._first_block * self._block_rows, self._row_bytes, []
        for number in numbers.ravel().tolist():
            if not first <= number < self.end:
                raise IndexError(_NOT_HELD)
            block, row = divmod(number - first, self._block_rows)
            if block not in plain:
                plain[block] = self._unpack(self._blocks[block])
            pieces.append(plain[block][row * size : (row + 1) * size])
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
        with as_user_error():
            if self._codec.family == "delta":
                out, places = np.empty((self._block_rows, self._row_bytes), np.uint8), np.arange(self._block_rows)
                spans.decode([packed], np.zeros_like(out[:1]), np.zeros(1, np.int64), places, 32, places, out)
                return out.tobytes()
            planes = self._codec.decompress(packed, self._block_rows * self._row_bytes)
        return np.frombuffer(planes, np.uint8).reshape(4, self._width, -1).T.tobytes()


class _RowRing(RowStore):
    """Uncompressed rows in one array, which reads many times as fast as blocks. Its saved form is a RowStore's."""

    def __init__(self, width: int, capacity: int) -> None:
        super().__init__(width, "none")
        self._capacity = capacity
        # The saved form starts at the edge of a block, so up to one block of older rows must survive too.
        self._ring = np.zeros((capacity + self._block_rows, width), np.float32)

    @property
    def nbytes(self) -> int:
        return self._ring[: self.end].nbytes

    def append(self, rows: ArrayLike) -> None:
        rows = np.asarray(rows, np.float32).reshape(-1, self._width)
        start = self.end % len(self._ring)
        if start + len(rows) <= len(self._ring):
            self._ring[start : start + len(rows)] = rows
        else:
            self._ring[np.arange(start, start + len(rows)) % len(self._ring)] = rows
        self.end += len(rows)

    def drop_before(self, number: int) -> None:
        """New rows overwrite the oldest, so there is nothing to free."""

    def read(self, numbers: ArrayLike) -> np.ndarray:
        numbers = np.asarray(numbers, np.int64)
        out = np.empty((*numbers.shape, self._width), np.float32)
        first = max(self.end - len(self._ring), 0)
        if not _read_ring(self._ring, numbers.ravel(), first, self.end, out.reshape(-1, self._width)):
            raise IndexError(_NOT_HELD)
        return out

    def state_dict(self) -> dict[str, Any]:
        state = self._state_of_views()
        return state | {"blocks": [bytes(block) for block in state["blocks"]]}

    def lent_state(self) -> dict[str, Any]:
        """`state_dict` with no copy of the rows, to be saved before the next append."""
        state = self._state_of_views()
        return state | {"blocks": Lent(state["blocks"])}

    def _state_of_views(self) -> dict[str, Any]:
        first_block = max(self.end - self._capacity, 0) // self._block_rows
        starts = range(first_block * self._block_rows, self.end + 1, self._block_rows)
        *blocks, tail = (self._bytes_of(start, min(start + self._block_rows, self.end)) for start in starts)
        return {"layout": self._layout(), "blocks": blocks, "first_block": first_block, "tail": bytes(tail)}

    def _bytes_of(self, start: int, stop: int) -> memoryview:
        """These rows where they lie, or a copy if they wrap around the ring's end."""
        slot = start % len(self._ring)
        rows = self._ring[slot : slot + stop - start]
        if len(rows) < stop - start:
            rows = np.concatenate((rows, self._ring[: stop % len(self._ring)]))
        return rows.reshape(-1).view(np.uint8).data

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = RowStore(self._width, "none")
        saved.load_state_dict(state)
        self.end = saved._first_block * self._block_rows
        for block in (*saved._blocks, bytes(saved._tail)):
            self.append(np.frombuffer(block, np.float32))


def row_store(width: int, compression: str, capacity: int) -> RowStore:
    """The fastest RowStore for a caller that reads only the newest `capacity` rows."""
    store = RowStore(width, compression)
    return _RowRing(width, capacity) if Codec(compression).family == "none" else store


class NumberQueue:
    """Ascending row numbers. Appending one and dropping the oldest take the same time however many are held."""

    def __init__(self, numbers: ArrayLike = ()) -> None:
        self.load_state_dict(np.asarray(numbers))

    def __len__(self) -> int:
        return self._stop - self._start

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array[self._start : self._stop], dtype)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def state_dict(self) -> np.ndarray:
        return np.asarray(self)

    def load_state_dict(self, numbers: np.ndarray) -> None:
        self._array = np.array(numbers, np.int64)  # The queue is `_array[_start:_stop]`, and the rest is spare room.
        self._start = 0
        self._stop = len(self._array)

    def append(self, number: int) -> None:
        if self._stop == len(self._array):
            held = self._array[self._start : self._stop]
            self._array = np.concatenate((held, np.zeros(len(held) // 8 + 8, np.int64)))
            self._start, self._stop = 0, len(held)
        self._array[self._stop] = number
        self._stop += 1

    def drop_below(self, number: int) -> None:
        self._start += int(self._array[self._start : self._stop].searchsorted(number))

    def find(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For those of `numbers` that are in the queue: their positions in `numbers`, and in the queue."""
        return _find_sorted(self._array[self._start : self._stop], numbers)


@threaded_kernel
def _read_ring(ring: np.ndarray, numbers: np.ndarray, first: int, end: int, out: np.ndarray) -> bool:
    """`out[i] = ring[numbers[i] % len(ring)]`. Returns False if a number is not in `range(first, end)`."""
    lap_start = first - first % len(ring)
    for i in range(len(numbers)):
        if not first <= numbers[i] < end:
            return False
        slot = numbers[i] - lap_start
        row = ring[slot if slot < len(ring) else slot - len(ring)]
        for column in range(len(row)):
            out[i, column] = row[column]
    return True


@threaded_kernel
def _find_sorted(ascending: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of indices (i, j) at which `numbers[i] == ascending[j]`, as two arrays."""
    # All the binary searches take each step together, with no branch, so that the CPU can overlap them.
    places = np.zeros(len(numbers), np.int64)
    remaining = len(ascending)
    if remaining == 0:
        return places[:0], places[:0]
    while remaining > 1:
        half = remaining // 2
        for i in range(len(numbers)):
            places[i] += half * (ascending[places[i] + half] <= numbers[i])
        remaining -= half
    found = np.flatnonzero(ascending[places] == numbers)
    return found, places[found]
