"""A hash table of counted entries, which grows by adding blocks.

So a thread can read entries while another adds some, and a growth that fails leaves everything as it was. Nor does
growing ever pause: the buckets are split one at a time (linear hashing; Litwin, 1980).

An entry is a few words long, and is known by its *place*. Entry 0 is all zeros, and is never freed. Beside each are
    its count: the references to it, or -1 if the place is free;
    its link: the next place in the same bucket or in the list of free places, where 0 ends both.

A snapshot must not double the memory. So `freeze` turns the entries into `bytes`, one block at a time, which the table
and the snapshot then share. The next insertion first turns them back. A loaded table starts out frozen.

Kernels are given `Table.state`, an int64 array with the fields below and then two addresses for each block: that of
its counts, links and bucket heads, and that of its entries.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..compiling import helper, kernel
from .memory import address_of, copy_bytes, lazy_zeros, load_int32, load_word, store_int32

_LOG, _LOG_MASK = 0, 1
USED = 2  # places that were ever used; the free ones among them are used again first
WRITES = 3  # entries that were ever written
_FIRST_FREE, _CAPACITY, _WORDS, _KEY_WORDS, _BUCKETS, _BUCKET_MASK, _MULTIPLIER, _IS_FROZEN, _BLOCKS = range(4, 13)

_BLOCK_BITS = 15
BLOCK = 1 << _BLOCK_BITS  # places
_MAX_PLACES = 2**31
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_LOG_LENGTH = 2**18  # a power of two


class Table:
    """Entries of `words` words, which are found by the first `key_words` of them.

    A thread that reads entries while another may write must keep `for_readers` in a variable until it is done.
    """

    def __init__(self, words: int, key_words: int) -> None:
        self.state = lazy_zeros((_BLOCKS + 2 * _MAX_PLACES // BLOCK,), np.int64)
        self.state[[USED, _BUCKETS, _WORDS, _KEY_WORDS, _MULTIPLIER]] = 1, 1, words, key_words, _HASH_MULTIPLIER
        self._entry_bytes = 8 * words
        self._memory: dict[tuple[int, int], Any] = {}  # the array or bytes for each index in `state` and its address
        self.for_readers: list[Any] = []  # It keeps alive the memory that entries move out of from now on.
        self._log = np.zeros(0, np.int32)
        self.make_room(0)

    @classmethod
    def of_saved(cls, words: int, blocks: Sequence[Any]) -> "Table":
        """A table that reads these blocks of entries in place. Its counts are 0, and it cannot yet find an entry."""
        table = cls(words, words)
        sizes = [memoryview(block).nbytes for block in blocks]
        count, rest = divmod(sum(sizes), 8 * words)
        if rest or not 0 < count < _MAX_PLACES or sizes != table._sizes_of_blocks(count):
            raise ValueError("the blocks have the wrong sizes")
        table.make_room(count - 1)
        for number, block in enumerate(blocks):
            table._move_entries(number, block)
        table.state[[USED, _IS_FROZEN]] = count, True
        if table.entries(np.zeros(1)).any():
            raise ValueError("entry 0 is not all zeros")
        return table

    def __len__(self) -> int:
        return self.state.item(USED)

    @property
    def writes(self) -> int:
        return self.state.item(WRITES)

    @property
    def nbytes(self) -> int:
        """Free places count, since they are kept for reuse."""
        return len(self) * (self._entry_bytes + 8) + 4 * self.state.item(_BUCKETS) + self._log.nbytes

    def make_room(self, count: int) -> None:
        """Make sure that `count` more entries can be inserted."""
        if len(self) + count >= _MAX_PLACES:
            raise MemoryError("a pool holds at most 2**31 distinct entries of each kind")
        if self.state.item(_IS_FROZEN):
            self._thaw()
        while len(self) + count > self.state.item(_CAPACITY):
            # The block counts as there only once the capacity says so, which is the last step.
            at = _BLOCKS + 2 * self._block_count
            self._point(at, lazy_zeros((3, BLOCK), np.int32))
            self._point(at + 1, lazy_zeros((BLOCK * self._entry_bytes,), np.uint8))
            self.state[_CAPACITY] += BLOCK

    def counts(self) -> np.ndarray:
        """A copy of the count at each used place."""
        return self._column(0)

    def entries(self, places: np.ndarray) -> np.ndarray:
        """A copy of these entries, each as a row of int32."""
        out = np.empty((len(places), self._entry_bytes // 4), np.int32)
        _alive = self.for_readers
        _gather(self.state, np.ascontiguousarray(places, np.int32), out)
        return out

    def freeze(self) -> list[bytes]:
        """The entries at all used places, a block at a time. Until the next insertion they take no further memory."""
        self.state[_IS_FROZEN] = True
        blocks = []
        for number, size in enumerate(self._sizes_of_blocks(len(self))):
            if not isinstance(self._entries_of(number), bytes):
                self._move_entries(number, self._entries_of(number)[:size].tobytes())
            blocks.append(self._entries_of(number))
        return blocks

    def take_over(self, saved: "Table") -> None:
        """Fill this table, which has only entry 0, from one `of_saved` bytes. The entries with no count are free."""
        _link_all(saved.state)
        saved.state[WRITES] = self.writes + _LOG_LENGTH + 1  # So a copy of the table cannot catch up from the log.
        self._memory |= saved._memory
        end = _BLOCKS + 2 * saved._block_count
        self.state[USED:end] = saved.state[USED:end]

    def start_log(self) -> None:
        """From now on, note which places are written, so that a copy of the table can catch up."""
        if not self.state[_LOG]:
            self._log = lazy_zeros((_LOG_LENGTH,), np.int32)
            self.state[[_LOG, _LOG_MASK]] = self._log.ctypes.data, _LOG_LENGTH - 1

    def written_between(self, start: int, stop: int) -> np.ndarray | None:
        """The places of the writes with these numbers, or None if the log no longer reaches back that far."""
        places = self._log[np.arange(max(start, stop - len(self._log)), stop) % len(self._log)]
        # This is checked afterwards, because a writer in another thread may have gone on meanwhile.
        return np.unique(places) if self.writes - start <= len(self._log) else None

    @property
    def _block_count(self) -> int:
        return self.state.item(_CAPACITY) // BLOCK

    def _thaw(self) -> None:
        for number in range(self._block_count):
            if isinstance(frozen := self._entries_of(number), bytes):
                # This is just the size of a block's bytes object, so that each fits into the hole that the last left.
                entries = np.empty(BLOCK * self._entry_bytes + sys.getsizeof(b""), np.uint8)
                entries[: len(frozen)] = np.frombuffer(frozen, np.uint8)
                self._move_entries(number, entries)
        self.state[_IS_FROZEN] = False

    def _entries_of(self, number: int) -> Any:
        return self._pointed_to(_BLOCKS + 2 * number + 1)

    def _move_entries(self, number: int, memory: Any) -> None:
        """From now on, read a block's entries from this memory."""
        at = _BLOCKS + 2 * number + 1
        old = at, self.state.item(at)
        self._point(at, memory)
        # A reader that began before holds the old list, and through it all later ones. If none does, the list goes.
        later: list[Any] = []
        self.for_readers += [self._memory[old], later]
        self.for_readers = later
        del self._memory[old]

    def _point(self, at: int, memory: Any) -> None:
        """Put an address into `state`. Wherever an interrupt comes, the one that is there has its memory."""
        address = np.frombuffer(memory, np.uint8).ctypes.data
        self._memory[at, address] = memory
        self.state[at] = address

    def _pointed_to(self, at: int) -> Any:
        return self._memory[at, self.state.item(at)]

    def _sizes_of_blocks(self, places: int) -> list[int]:
        return [min(places - start, BLOCK) * self._entry_bytes for start in range(0, places, BLOCK)]

    def _column(self, column: int) -> np.ndarray:
        blocks = [self._pointed_to(_BLOCKS + 2 * number) for number in range(self._block_count)]
        return np.concatenate([block[column] for block in blocks])[: len(self)]


@helper
def _cell(table: np.ndarray, column: int, place: int) -> int:
    return table[np.uint64(_BLOCKS + 2 * (place >> _BLOCK_BITS))] + 4 * (column * BLOCK + (place & (BLOCK - 1)))


@helper
def entry_at(table: np.ndarray, place: int, words: int) -> int:
    """The address of an entry. The caller gives the table's `words` as a constant, which makes for faster code."""
    return table[np.uint64(_BLOCKS + 2 * (place >> _BLOCK_BITS) + 1)] + 8 * words * (place & (BLOCK - 1))


@helper
def count_at(table: np.ndarray, place: int) -> int:
    return load_int32(_cell(table, 0, place))


@helper
def set_count(table: np.ndarray, place: int, count: int) -> None:
    store_int32(_cell(table, 0, place), count)


@helper
def next_in_bucket(table: np.ndarray, place: int) -> int:
    return load_int32(_cell(table, 1, place))


@helper
def has_room(table: np.ndarray, count: int) -> bool:
    return table[USED] + count <= table[_CAPACITY] and not table[_IS_FROZEN]


@helper
def next_place(table: np.ndarray) -> int:
    """Where the next entry will go."""
    return table[_FIRST_FREE] or table[USED]


@helper
def mix(table: np.ndarray, mixed: np.uint64, word: np.uint64) -> np.uint64:
    """One step of the hash. Multiplying moves each bit into the upper half, and the next step folds that half down."""
    return (mixed ^ (mixed >> np.uint64(32)) ^ word) * np.uint64(table[_MULTIPLIER])


@helper
def _head(table: np.ndarray, key: int) -> int:
    """The address of the head of the bucket for the key at this address."""
    mixed = np.uint64(0)
    for word in range(table[_KEY_WORDS]):
        mixed = mix(table, mixed, load_word(key + 8 * word))
    bucket = np.int64(mix(table, mixed, np.uint64(0)) >> np.uint64(32)) & table[_BUCKET_MASK]
    if bucket >= table[_BUCKETS]:  # That bucket has not been split off yet, and its entries are still in its twin.
        bucket &= table[_BUCKET_MASK] >> 1
    return _cell(table, 2, bucket)


@helper
def first_in_bucket(table: np.ndarray, key: int) -> int:
    return load_int32(_head(table, key))


@helper
def _link_in(table: np.ndarray, place: int) -> None:
    head = _head(table, entry_at(table, place, table[_WORDS]))
    store_int32(_cell(table, 1, place), load_int32(head))
    store_int32(head, place)


@helper
def _split_bucket(table: np.ndarray) -> None:
    """Add one bucket, which takes about half of the entries of its twin."""
    new = table[_BUCKETS]
    table[_BUCKETS] += 1
    if new > table[_BUCKET_MASK]:
        table[_BUCKET_MASK] = 2 * table[_BUCKET_MASK] + 1
    twin = _cell(table, 2, new & (table[_BUCKET_MASK] >> 1))
    place = load_int32(twin)
    store_int32(twin, 0)
    while place:
        following = next_in_bucket(table, place)
        _link_in(table, place)
        place = following


@helper
def insert(table: np.ndarray, entry: int) -> int:
    """Copy in the entry at this address, with a count of 0, and return its place. The table must have room."""
    place = next_place(table)
    if place == table[USED]:
        table[USED] += 1
    else:
        table[_FIRST_FREE] = next_in_bucket(table, place)
    copy_bytes(entry_at(table, place, table[_WORDS]), entry, 8 * table[_WORDS])
    set_count(table, place, 0)
    _link_in(table, place)
    if 4 * table[_BUCKETS] < 3 * table[USED]:
        _split_bucket(table)
    if table[_LOG]:
        store_int32(table[_LOG] + 4 * (table[WRITES] & table[_LOG_MASK]), place)
    table[WRITES] += 1
    return place


@helper
def remove(table: np.ndarray, place: int) -> None:
    """Move an entry from its bucket to the free list. Its words stay as they are until the place is used again."""
    link = _head(table, entry_at(table, place, table[_WORDS]))
    while load_int32(link) != place:
        link = _cell(table, 1, load_int32(link))
    store_int32(link, next_in_bucket(table, place))
    _free(table, place)


@helper
def _free(table: np.ndarray, place: int) -> None:
    set_count(table, place, -1)
    store_int32(_cell(table, 1, place), table[_FIRST_FREE])
    table[_FIRST_FREE] = place


@helper
def zero_counts(table: np.ndarray) -> None:
    for place in range(1, table[USED]):
        set_count(table, place, min(count_at(table, place), 0))


@kernel
def _link_all(table: np.ndarray) -> None:
    """Give a saved table the buckets that inserting its entries would have, and its list of free places."""
    table[_BUCKETS] = (3 * table[USED] + 3) // 4
    while table[_BUCKET_MASK] < table[_BUCKETS] - 1:
        table[_BUCKET_MASK] = 2 * table[_BUCKET_MASK] + 1
    for place in range(table[USED] - 1, 0, -1):
        if count_at(table, place):
            _link_in(table, place)
        else:
            _free(table, place)


@kernel
def _gather(table: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    size = 8 * table[_WORDS]
    for row in range(len(places)):
        copy_bytes(address_of(out) + row * size, entry_at(table, np.int64(places[row]), table[_WORDS]), size)
