"""A hash table of counted entries, which grows by adding blocks and never moves an entry.

So a thread can read entries while another adds some, and a growth that fails leaves everything as it was. Nor does
growing ever pause: the buckets are split one at a time (linear hashing; Litwin, 1980).

An entry is a few words long, and is known by its *place*. Entry 0 is all zeros, and is never freed. Beside each are
    its count: the references to it, or -1 if the place is free;
    its link: the next place in the same bucket or in the list of free places, where 0 ends both.

Kernels are given `Table.state`, an int64 array with the fields below and then the address of each block.
"""

import numpy as np

from ..compiling import helper, kernel
from .memory import address_of, copy_bytes, lazy_zeros, load_int32, load_word, store_int32

USED = 0  # places that were ever used; the free ones among them are used again first
WRITES = 1  # entries that were ever written
_FIRST_FREE, _CAPACITY, _WORDS, _KEY_WORDS, _BUCKETS, _BUCKET_MASK, _MULTIPLIER, _LOG, _LOG_MASK, _BLOCKS = range(2, 12)

_BLOCK_BITS = 15
_BLOCK = 1 << _BLOCK_BITS  # A block has this many counts, then as many links, bucket heads and entries.
_MAX_PLACES = 2**31
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_LOG_LENGTH = 2**18  # a power of two


class Table:
    """Entries of `words` words, which are found by the first `key_words` of them."""

    def __init__(self, words: int, key_words: int) -> None:
        self.state = lazy_zeros((_BLOCKS + _MAX_PLACES // _BLOCK,), np.int64)
        self.state[[USED, _BUCKETS, _WORDS, _KEY_WORDS, _MULTIPLIER]] = 1, 1, words, key_words, _HASH_MULTIPLIER
        self._words = words
        self._blocks: list[np.ndarray] = []
        self._log = np.zeros(0, np.int32)
        self.make_room(0)

    def __len__(self) -> int:
        return self.state.item(USED)

    @property
    def writes(self) -> int:
        return self.state.item(WRITES)

    @property
    def nbytes(self) -> int:
        """Free places count, since they are kept for reuse."""
        return len(self) * (8 * self._words + 8) + 4 * self.state.item(_BUCKETS) + self._log.nbytes

    def make_room(self, count: int) -> None:
        """Make sure that `count` more entries can be inserted."""
        if len(self) + count >= _MAX_PLACES:
            raise MemoryError("a pool holds at most 2**31 distinct entries of each kind")
        while len(self) + count > self.state.item(_CAPACITY):
            # The block counts as there only once the capacity says so, which is the last step.
            number = self.state.item(_CAPACITY) // _BLOCK
            self._blocks[number:] = [lazy_zeros((3 + 2 * self._words, _BLOCK), np.int32)]
            self.state[_BLOCKS + number] = self._blocks[number].ctypes.data
            self.state[_CAPACITY] += _BLOCK

    def counts(self) -> np.ndarray:
        """A copy of the count at each used place."""
        return np.concatenate([block[0] for block in self._blocks])[: len(self)]

    def entries(self, places: np.ndarray) -> np.ndarray:
        """A copy of these entries, each as a row of int32."""
        out = np.empty((len(places), 2 * self._words), np.int32)
        _gather(self.state, np.ascontiguousarray(places, np.int32), out)
        return out

    def all_entries(self) -> np.ndarray:
        return self.entries(np.arange(len(self), dtype=np.int32))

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


@helper
def _cell(table: np.ndarray, column: int, place: int) -> int:
    return table[np.uint64(_BLOCKS + (place >> _BLOCK_BITS))] + 4 * (column * _BLOCK + (place & (_BLOCK - 1)))


@helper
def entry_at(table: np.ndarray, place: int, words: int) -> int:
    """The address of an entry. The caller gives the table's `words` as a constant, which makes for faster code."""
    return table[np.uint64(_BLOCKS + (place >> _BLOCK_BITS))] + 12 * _BLOCK + 8 * words * (place & (_BLOCK - 1))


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
    return table[USED] + count <= table[_CAPACITY]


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
    set_count(table, place, -1)
    store_int32(_cell(table, 1, place), table[_FIRST_FREE])
    table[_FIRST_FREE] = place


@helper
def zero_counts(table: np.ndarray) -> None:
    for place in range(1, table[USED]):
        set_count(table, place, min(count_at(table, place), 0))


@kernel
def _gather(table: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    size = 8 * table[_WORDS]
    for row in range(len(places)):
        copy_bytes(address_of(out) + row * size, entry_at(table, np.int64(places[row]), table[_WORDS]), size)
